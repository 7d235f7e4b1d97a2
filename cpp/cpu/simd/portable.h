// Sixteen-byte vectors, which the compiler maps to SSE2, NEON or scalars.
#pragma once

#include "cpu/simd/codes.h"

namespace moekern::cpu::portable {

constexpr int kLanes = 4, kAccumulators = 12;
using Floats = float __attribute__((vector_size(16)));
using Ints = int __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));

MOEKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// An aligned store that may bypass the caches. Other threads see it after `finish_streams`.
MOEKERN_INLINE void stream(u8* to, Floats values) { memcpy(to, &values, sizeof values); }
MOEKERN_INLINE void finish_streams() {}

MOEKERN_INLINE Words widen_bytes(const u8* from) {
  return Words{from[0], from[1], from[2], from[3]};
}

MOEKERN_INLINE Words widen_halves(const u8* from) {
  const u16* halves = reinterpret_cast<const u16*>(from);
  return Words{halves[0], halves[1], halves[2], halves[3]};
}

MOEKERN_INLINE Floats load_f16(const u8* from) {
  return minifloat_value<Floats>(Element::F16, widen_halves(from));
}

// The values of codes of up to four bits, from the low bits of one byte of each lane.
template <Element kElement>
MOEKERN_INLINE Floats small_code_values(Words codes, int byte) {
  return is_integer(kElement) ? integer_values<kElement, Floats>(codes, byte)
                              : minifloat_value<Floats>(kElement, codes >> 8 * byte);
}

MOEKERN_INLINE Floats e4m3_values(Words codes, int byte) {
  return minifloat_value<Floats>(Element::E4M3, codes >> 8 * byte);
}

// The sums of the lanes of four vectors.
MOEKERN_INLINE Floats fold_four(Floats a, Floats b, Floats c, Floats d) {
  const auto lane = [&](int i) { return Floats{a[i], b[i], c[i], d[i]}; };
  return (lane(0) + lane(2)) + (lane(1) + lane(3));
}

// Reads half a vector from each of kLanes rows, and gives its words with a row in each lane.
MOEKERN_INLINE void load_transposed(const u8* from, i64 stride, Words (&words)[kLanes / 2]) {
  u32 halves[kLanes][kLanes / 2];
  for (int row = 0; row < kLanes; ++row) memcpy(halves[row], from + row * stride, sizeof *halves);
  for (int i = 0; i < kLanes / 2; ++i)
    words[i] = Words{halves[0][i], halves[1][i], halves[2][i], halves[3][i]};
}

}  // namespace moekern::cpu::portable
