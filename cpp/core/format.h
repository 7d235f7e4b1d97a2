// A format is data: an element and a scheme of scales.
#pragma once

#include "core/element.h"
#include "moekern/enums.h"

namespace moekern {

struct FormatTraits {
  Element element, scale_type;
  int group;  // 0: the whole row
  bool has_global_scale;

  MOEKERN_INLINE constexpr bool has_fixed_scheme() const { return bits_of(scale_type) == 8; }
};

MOEKERN_INLINE constexpr FormatTraits traits(Format format) {
#define X(name, text, element, scale_type, group, global) \
  if (format == Format::name) return {Element::element, Element::scale_type, group, global};
  MOEKERN_FORMATS(X)
#undef X
  return {Element::F32, Element::F32, 0, false};
}

// Groups are powers of two, so a column finds its scale with a shift.
constexpr int kSmallestGroup = 16, kLargestGroup = 128, kWholeRowShift = 30;

MOEKERN_INLINE constexpr int group_shift(int group) {
  int shift = 0;
  while (shift < kWholeRowShift && 1 << shift != group) ++shift;
  return shift;
}

MOEKERN_INLINE constexpr int group_count(int columns, int shift) {
  return ((columns - 1) >> shift) + 1;
}

}  // namespace moekern
