// The tensor-core kernels that are built. Each entry is one instantiation of every GEMM.
#pragma once

#include "core/matrix.h"

namespace moekern::cuda {

// How scales reach the K loop.
enum class Scaling {
  None,
  Direct,  // in groups of one step, read as they are stored: e8m0, or bf16 for integers
  Scaled,  // any scales, converted to a small table first
  Affine,  // likewise, with zero points or offsets
};

struct DecoderKind {
  Element element, operand;
  int step;  // columns between two loads of scales; it serves groups of this size or more
  Scaling scaling;
  bool all_widths;  // gets every token width of the tiled kernel, at a cost in build time

  MOEKERN_INLINE constexpr int entry_bytes() const {
    return scaling == Scaling::Affine ? 16 : scaling == Scaling::Scaled ? 4 : 0;
  }
};

// The first that fits is used.
inline constexpr DecoderKind kDecoders[] = {
    {Element::BF16, Element::BF16, 128, Scaling::None, true},
    {Element::Int4, Element::BF16, 128, Scaling::Direct, true},
    {Element::Int4, Element::BF16, 64, Scaling::Direct, false},
    {Element::Int4, Element::BF16, 32, Scaling::Direct, true},
    {Element::Int2, Element::BF16, 128, Scaling::Direct, false},
    {Element::Int2, Element::BF16, 64, Scaling::Direct, false},
    {Element::Int2, Element::BF16, 32, Scaling::Direct, false},
    {Element::Int4, Element::BF16, 32, Scaling::Scaled, false},
    {Element::Int2, Element::BF16, 32, Scaling::Scaled, false},
    {Element::Int8, Element::BF16, 32, Scaling::Scaled, false},
    {Element::Int4, Element::BF16, 16, Scaling::Affine, false},
    {Element::Int2, Element::BF16, 16, Scaling::Affine, false},
    {Element::Int8, Element::BF16, 16, Scaling::Affine, false},
    {Element::E2M1, Element::BF16, 32, Scaling::Direct, true},
    {Element::E2M1, Element::BF16, 16, Scaling::Scaled, true},
    {Element::E2M3, Element::BF16, 32, Scaling::Direct, false},
    {Element::E4M3, Element::BF16, 16, Scaling::Scaled, false},
    {Element::F16, Element::F16, 128, Scaling::None, false},
    {Element::Int4, Element::F16, 16, Scaling::Affine, false},
    {Element::Int2, Element::F16, 16, Scaling::Affine, false},
    {Element::Int8, Element::F16, 16, Scaling::Affine, false},
    {Element::E2M1, Element::F16, 32, Scaling::Scaled, false},
    {Element::E2M1, Element::F16, 16, Scaling::Scaled, false},
    {Element::E2M3, Element::F16, 32, Scaling::Scaled, false},
    {Element::E4M3, Element::F16, 16, Scaling::Scaled, false},
};
constexpr int kDecoderCount = sizeof kDecoders / sizeof *kDecoders;

MOEKERN_INLINE constexpr Element direct_scale_type(Element element) {
  return is_integer(element) ? Element::BF16 : Element::E8M0;
}

// Returns -1 for the float32 operand, which has one kernel for all formats.
inline int find_decoder(const Matrix& m, Element operand) {
  for (int i = 0; i < kDecoderCount; ++i) {
    const DecoderKind& kind = kDecoders[i];
    if (kind.element != m.element() || kind.operand != operand) continue;
    if (1 << m.group_shift < kind.step || (m.zeros && kind.scaling != Scaling::Affine)) continue;
    const bool as_stored =
        m.scales.type == direct_scale_type(kind.element) && 1 << m.group_shift == kind.step;
    if (kind.scaling != Scaling::Direct || as_stored) return i;
  }
  return -1;
}

// What applies to all of an expert's matrix. It is fetched ahead of the weights: behind them, a
// load takes microseconds.
struct ExpertScales {
  float bound, global[2];
};

// Bytes of one group of a panel's scales or zeros.
MOEKERN_INLINE int cell_bytes(const View& view) { return view ? int(view.stride[2]) : 0; }

}  // namespace moekern::cuda
