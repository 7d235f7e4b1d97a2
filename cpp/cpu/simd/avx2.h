// AVX2 with FMA and F16C. portable.h describes each function.
#pragma once

#include <immintrin.h>

#include "core/element.h"

namespace moekern::cpu::avx2 {

constexpr int kLanes = 8, kAccumulators = 12;
using Floats = float __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));

MOEKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

MOEKERN_INLINE Words widen_bytes(const u8* from) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
MOEKERN_INLINE Words widen_halves(const u8* from) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
MOEKERN_INLINE Floats load_f16(const u8* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

template <Element kElement>
MOEKERN_INLINE Floats small_code_values(Words codes) {
  if (kElement == Element::Int4) return _mm256_cvtepi32_ps(__m256i((codes & 15) - 8));
  const auto look_up = [&](Floats table) { return _mm256_permutevar8x32_ps(table, __m256i(codes)); };
  if (kElement == Element::Int2) return look_up(Floats{-2, -1, 0, 1, -2, -1, 0, 1});
  const Floats magnitudes = minifloat_value<Floats>(kElement, Words{0, 1, 2, 3, 4, 5, 6, 7});
  return Floats(Words(look_up(magnitudes)) | (codes << 28 & 0x80000000));
}

MOEKERN_INLINE void transpose(Words (&m)[kLanes]) {
  __m256i a[kLanes], b[kLanes];
  for (int i = 0; i < kLanes; i += 2) {
    a[i] = _mm256_unpacklo_epi32(__m256i(m[i]), __m256i(m[i + 1]));
    a[i + 1] = _mm256_unpackhi_epi32(__m256i(m[i]), __m256i(m[i + 1]));
  }
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i / 2 % 2;
    b[i] = _mm256_unpacklo_epi64(a[from], a[from + 2]);
    b[i + 1] = _mm256_unpackhi_epi64(a[from], a[from + 2]);
  }
  for (int i = 0; i < 4; ++i) {
    m[i] = Words(_mm256_permute2x128_si256(b[i], b[i + 4], 0x20));
    m[i + 4] = Words(_mm256_permute2x128_si256(b[i], b[i + 4], 0x31));
  }
}

}  // namespace moekern::cpu::avx2
