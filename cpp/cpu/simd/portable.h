// Sixteen-byte vectors, which the compiler maps to SSE2, NEON or scalars.
#pragma once

#include "core/element.h"

namespace moekern::cpu::portable {

constexpr int kLanes = 4, kAccumulators = 12;
using Floats = float __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));

MOEKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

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

// The values of codes of up to four bits, in the low bits of each lane; the others are ignored.
template <Element kElement>
MOEKERN_INLINE Floats small_code_values(Words codes) {
  using Ints = int __attribute__((vector_size(16)));
  codes &= (1 << bits_of(kElement)) - 1;
  if (!is_integer(kElement)) return minifloat_value<Floats>(kElement, codes);
  return __builtin_convertvector(Ints(codes) - middle_code(kElement), Floats);
}

// The sums of the lanes of four vectors.
MOEKERN_INLINE Floats fold_four(Floats a, Floats b, Floats c, Floats d) {
  const auto lane = [&](int i) { return Floats{a[i], b[i], c[i], d[i]}; };
  return (lane(0) + lane(2)) + (lane(1) + lane(3));
}

MOEKERN_INLINE void transpose(Words (&m)[kLanes]) {
  const Words a = m[0], b = m[1], c = m[2], d = m[3];
  for (int i = 0; i < kLanes; ++i) m[i] = Words{a[i], b[i], c[i], d[i]};
}

}  // namespace moekern::cpu::portable
