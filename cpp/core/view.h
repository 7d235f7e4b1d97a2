// A tensor of up to three axes as the kernels see it.
#pragma once

#include "core/element.h"

namespace moekern {

struct View {
  u8* data = nullptr;
  i64 stride[3] = {};  // in bytes; 0 along an axis that is absent or broadcast
  Element type = Element::F32;

  MOEKERN_INLINE explicit operator bool() const { return data != nullptr; }
  MOEKERN_INLINE u8* at(i64 i, i64 j = 0, i64 k = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }
  template <class T>
  MOEKERN_INLINE T& as(i64 i, i64 j = 0, i64 k = 0) const {
    return *reinterpret_cast<T*>(at(i, j, k));
  }
  MOEKERN_INLINE float load(i64 i, i64 j = 0, i64 k = 0) const {
    const u8* address = at(i, j, k);
    if (type == Element::F32) return *reinterpret_cast<const float*>(address);
    const u32 code = *reinterpret_cast<const u16*>(address);
    return type == Element::BF16 ? value_of(Element::BF16, code) : value_of(Element::F16, code);
  }
  MOEKERN_INLINE float load_or(float absent, i64 i, i64 j = 0) const {
    return data ? load(i, j) : absent;
  }
};

// Floating-point values `stride` bytes apart. The contiguous loop is apart so that it vectorises.
MOEKERN_INLINE void load_run(Element type, const u8* from, i64 stride, int count, float* to) {
  with_plain(type, [&](auto tag) {
    constexpr Element kType = decltype(tag)::kValue;
    constexpr int kBytes = bytes_of(kType);
    if (stride == kBytes) {
      for (int i = 0; i < count; ++i) to[i] = value_of(kType, load_code(kType, from + i * kBytes));
    } else {
      for (int i = 0; i < count; ++i) to[i] = value_of(kType, load_code(kType, from + i * stride));
    }
  });
}

MOEKERN_INLINE void store_run(Element type, u8* to, i64 stride, int count, const float* from) {
  with_plain(type, [&](auto tag) {
    constexpr Element kType = decltype(tag)::kValue;
    constexpr int kBytes = bytes_of(kType);
    if (stride == kBytes) {
      for (int i = 0; i < count; ++i) store_code(kType, to + i * kBytes, code_of(kType, from[i]));
    } else {
      for (int i = 0; i < count; ++i) store_code(kType, to + i * stride, code_of(kType, from[i]));
    }
  });
}

// Whether a [rows, columns] view can be read 16 bytes at a time.
MOEKERN_INLINE bool has_aligned_rows(const View& view, i64 columns) {
  const int bytes = bytes_of(view.type);
  return view.stride[1] == bytes &&
         (reinterpret_cast<uintptr_t>(view.data) | view.stride[0] | columns * bytes) % 16 == 0;
}

}  // namespace moekern
