// AVX2 with FMA and F16C. portable.h describes the common functions.
#pragma once

#include <immintrin.h>

#include "core/element.h"

#define MOEKERN_INT8_DOT

namespace moekern::cpu::avx2 {

constexpr int kLanes = 8, kAccumulators = 12;
using Floats = float __attribute__((vector_size(32)));
using Words = u32 __attribute__((vector_size(32)));

MOEKERN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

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
  const auto look_up = [&](Floats table) {
    return _mm256_permutevar8x32_ps(table, __m256i(codes));
  };
  if (kElement == Element::Int2) return look_up(Floats{-2, -1, 0, 1, -2, -1, 0, 1});
  const Floats magnitudes = minifloat_value<Floats>(kElement, Words{0, 1, 2, 3, 4, 5, 6, 7});
  return Floats(Words(look_up(magnitudes)) | (codes << 28 & 0x80000000));
}

// A running sum of products of bytes. Here a word keeps one wrapping 16-bit sum for its low two
// bytes and one for its high two, which holds 32 columns of 4-bit weights but not of 8-bit ones.
MOEKERN_INLINE u32 byte_dot_start(int low, int high) { return u16(low) | u32(high) << 16; }
MOEKERN_INLINE Words dot_bytes(Words unsigned_bytes, Words signed_bytes, Words sum) {
  __m256i total = _mm256_add_epi16(
      __m256i(sum), _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
  asm("" : "+x"(total));  // reordering these additions would spill their terms
  return Words(total);
}
MOEKERN_INLINE Words byte_dot_total(Words sum) {
  return Words(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}
MOEKERN_INLINE Words look_up_bytes(__m128i table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), __m256i(indices)));
}

MOEKERN_INLINE __m128 fold_four(Floats a, Floats b, Floats c, Floats d) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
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
