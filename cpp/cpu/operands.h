// The types that the CPU multiplies in. A word is 32 bits of one row: one or two values along K.
// Weights have a row in each lane and a token's word is broadcast, so no sum crosses lanes.
#pragma once

#include "core/layout.h"
#include "core/math.h"
#include "cpu/simd/simd.h"

namespace moekern::cpu::MOEKERN_ISA {

// A line of packed weights gives each plane four columns, which fill kQuadWords words.


struct Float32Operand {
  static constexpr Element kType = Element::F32;
  static constexpr int kWordColumns = 1, kQuadWords = 4;
  static constexpr u32 kCodeLanes = 1;  // the bit at which each of a word's codes starts

  MOEKERN_INLINE static Floats accumulate(Words weights, Words token, Floats sum) {
    return multiply_add(Floats(weights), Floats(token), sum);
  }

  template <Element kElement>
  MOEKERN_INLINE static Words from_codes(Words codes) {
    if constexpr (bits_of(kElement) <= 4) {
      return Words(small_code_values<kElement>(codes));
    } else {
      return Words(minifloat_value<Floats>(kElement, codes));
    }
  }

  // kLanes adjacent words of one row of row-major weights.
  template <Element kElement>
  MOEKERN_INLINE static Words from_row(const u8* from) {
    return Words(load_values<kElement>(from));
  }
};

#ifdef MOEKERN_BF16_DOT
struct Bfloat16Operand {
  static constexpr Element kType = Element::BF16;
  static constexpr int kWordColumns = 2, kQuadWords = 2;
  static constexpr u32 kCodeLanes = 0x10001;

  MOEKERN_INLINE static Floats accumulate(Words weights, Words token, Floats sum) {
    return dot_bf16(weights, token, sum);
  }

  template <Element kElement>
  MOEKERN_INLINE static Words from_codes(Words codes) {
    return code_pairs<kElement>(codes);
  }

  template <Element kElement>
  MOEKERN_INLINE static Words from_row(const u8* from) {
    if constexpr (kElement == Element::BF16) {
      return load<Words>(from);
    } else {
      return code_pairs<kElement>(Words(_mm512_cvtepu8_epi16(load<__m256i>(from))));
    }
  }
};
#endif

// The word of a plane whose first code is in this byte of a line.
template <class Operand>
MOEKERN_INLINE constexpr int word_in_plane(int line, int byte) {
  return column_in_plane(line, byte) / Operand::kWordColumns;
}

}  // namespace moekern::cpu::MOEKERN_ISA
