// Number types: their widths, and conversion from and to float.
#pragma once

#include "core/base.h"

namespace moekern {

// Integers are stored with 2^(bits - 1) added. core/factored.h describes the last two.
enum class Element : int {
  F32,
  F16,
  BF16,
  Int8,
  Int6,
  Int5,
  Int4,
  Int2,
  E4M3,
  E2M3,
  E2M1,
  E8M0,
  Factored8,
  Factored16
};

struct ElementTraits {
  int bits;
  int mantissa = 0, bias = 0;  // of a minifloat
  float largest = 0;
};

MOEKERN_INLINE constexpr ElementTraits traits(Element element) {
  switch (element) {
    case Element::F32:
      return {32};
    case Element::F16:
      return {16, 10, 15, 65504};
    case Element::BF16:
    case Element::Factored16:
      return {16};
    case Element::Int8:
      return {8, 0, 0, 127};
    case Element::Int6:
      return {6, 0, 0, 31};
    case Element::Int5:
      return {5, 0, 0, 15};
    case Element::Int4:
      return {4, 0, 0, 7};
    case Element::Int2:
      return {2, 0, 0, 1};
    case Element::E4M3:
      return {8, 3, 7, 448};
    case Element::E2M3:
      return {6, 3, 1, 7.5f};
    case Element::E2M1:
      return {4, 1, 1, 6};
    default:
      return {8};
  }
}

// For an element known only at run time, a GPU would take the switch above through two jump tables.
constexpr u64 kBitsLessOne = [] {
  u64 nibbles = 0;
  for (int i = 1; i <= int(Element::Factored16); ++i)
    nibbles |= u64(traits(Element(i)).bits - 1) << 4 * i;
  return nibbles;
}();
MOEKERN_INLINE constexpr int bits_of(Element element) {
  return element == Element::F32 ? 32 : int(kBitsLessOne >> 4 * int(element) & 15) + 1;
}
MOEKERN_INLINE constexpr int bytes_of(Element element) { return bits_of(element) / 8; }
MOEKERN_INLINE constexpr bool is_plain(Element element) { return element <= Element::BF16; }
MOEKERN_INLINE constexpr bool is_packed(Element element) { return bits_of(element) < 8; }
MOEKERN_INLINE constexpr bool is_integer(Element element) {
  return element >= Element::Int8 && element <= Element::Int2;
}
MOEKERN_INLINE constexpr bool is_factored(Element element) { return element >= Element::Factored8; }
MOEKERN_INLINE constexpr int middle_code(Element element) { return 1 << (bits_of(element) - 1); }

// The value of a code. F and U are float and u32, or vectors of them. No subnormal float is ever
// multiplied, which some processors do a hundred times slower.
template <class F, class U>
MOEKERN_INLINE F minifloat_value(Element element, U code) {
  const ElementTraits t = traits(element);
  const u32 sign = 1u << (t.bits - 1);
  const U magnitude = code & (sign - 1);
  const F normal = bit_cast<F>((magnitude << (23 - t.mantissa)) + (u32(127 - t.bias) << 23));
  const F subnormal = normal + normal - power_of_two(1 - t.bias);
  U bits = bit_cast<U>(magnitude < 1u << t.mantissa ? subnormal : normal);
  if (element == Element::E4M3) bits = magnitude == 0x7f ? bits | 0x7fc00000 : bits;
  if (element == Element::F16) bits = magnitude >= 0x7c00 ? bits | 0x7f800000 : bits;
  return bit_cast<F>(bits | (code & sign) << (32 - t.bits));
}

template <class F, class U>
MOEKERN_INLINE F e8m0_value(U code) {
  return bit_cast<F>(code == 0 || code == 255 ? code << 23 | 0x00400000 : code << 23);
}

MOEKERN_INLINE float value_of(Element element, u32 code) {
  if (element == Element::F32) return bit_cast<float>(code);
  if (element == Element::BF16) return bit_cast<float>(code << 16);
  if (element == Element::E8M0) return e8m0_value<float>(code);
  if (is_integer(element)) return float(int(code) - middle_code(element));
#ifdef __CUDA_ARCH__
  if (element == Element::F16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(code)));
    return value;
  }
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if (element == Element::E4M3) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(halves)));
    return value;
  }
#endif
  return minifloat_value<float>(element, code);
}

// Rounds to the nearest, ties to even. Saturates, except that fp16 overflows to infinity.
MOEKERN_INLINE u32 minifloat_code(Element element, float value) {
  const ElementTraits t = traits(element);
  const int shift = 23 - t.mantissa;
  const u32 given = magnitude_bits(value), sign = bit_cast<u32>(value) >> 31 << (t.bits - 1);
  const u32 bits = lesser(given, bit_cast<u32>(element == Element::F16 ? 65536.f : t.largest));
  // Adding a number whose last place is the code's makes the adder do the rounding.
  const u32 least = u32(128 - t.bias) << 23, binade = greater(bits & 0x7f800000, least);
  const u32 anchor = binade + (shift << 23);
  const u32 steps = bit_cast<u32>(bit_cast<float>(bits) + bit_cast<float>(anchor)) - anchor;
  const u32 code = steps + ((binade - least) >> shift);
  // A type without a NaN gives its largest value, whose code is the same.
  return sign | (t.bits >= 8 && given > 0x7f800000 ? (1u << (t.bits - 1)) - 1 : code);
}

// U is u32 or a vector of it; the result is in the low half.
template <class U>
MOEKERN_INLINE U bf16_code(U bits) {
  return ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x00400000
                                           : bits + 0x7fff + (bits >> 16 & 1)) >>
         16;
}

// E8M0 takes powers of two and NaN only.
MOEKERN_INLINE u32 code_of(Element element, float value) {
  if (element == Element::F32) return bit_cast<u32>(value);
  if (element == Element::BF16) return bf16_code(bit_cast<u32>(value));
  if (element == Element::E8M0) return magnitude_bits(value) >> 23;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if (element == Element::E4M3) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.f), "f"(value));
    return pair;
  }
#endif
  if (!is_integer(element)) return minifloat_code(element, value);
  const float middle = middle_code(element), raised = value > -middle ? value : -middle;
  return u32(int(round_to_integer(lesser(raised, middle - 1)) + middle));
}

MOEKERN_INLINE float rounded_to(Element element, float value) {
  return value_of(element, code_of(element, value));
}

// For types of whole bytes.
MOEKERN_INLINE u32 load_code(Element element, const u8* at) {
  if (bits_of(element) == 8) return *at;
  if (bits_of(element) == 16) return *reinterpret_cast<const u16*>(at);
  return *reinterpret_cast<const u32*>(at);
}
MOEKERN_INLINE void store_code(Element element, u8* at, u32 code) {
  if (bits_of(element) == 8) *at = u8(code);
  if (bits_of(element) == 16) *reinterpret_cast<u16*>(at) = u16(code);
  if (bits_of(element) == 32) *reinterpret_cast<u32*>(at) = code;
}

template <Element kElement>
struct ElementTag {
  static constexpr Element kValue = kElement;
};

// Calls function(tag) with the one of kChoices that equals `element`, so that loops over values
// are compiled for a known type.
template <Element... kChoices, class Function>
MOEKERN_INLINE void with_element(Element element, Function function) {
  ((element == kChoices ? function(ElementTag<kChoices>{}) : void()), ...);
}
template <class Function>
MOEKERN_INLINE void with_plain(Element element, Function function) {
  with_element<Element::F32, Element::F16, Element::BF16>(element, function);
}
template <class Function>
MOEKERN_INLINE void with_quantized(Element element, Function function) {
  with_element<Element::Int8, Element::Int6, Element::Int5, Element::Int4, Element::Int2,
               Element::E4M3, Element::E2M3, Element::E2M1>(element, function);
}
// Zero points count as scales here.
template <class Function>
MOEKERN_INLINE void with_scale_type(Element element, Function function) {
  with_element<Element::BF16, Element::E8M0, Element::E4M3, Element::F32, Element::F16,
               Element::Int8, Element::Factored16, Element::Factored8>(element, function);
}

}  // namespace moekern
