// Arithmetic on a register that holds two bf16 or two fp16 values, and mma.sync on such registers.
#pragma once

#include <cuda_fp8.h>

#include "core/element.h"
#include "cuda/ptx/sync.cuh"

namespace moekern::cuda {

// Unlike __byte_perm, it spends no instruction on masking the selector.
MOEKERN_DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

template <Element kType>
struct Pairs {
  static constexpr bool kBf16 = kType == Element::BF16;
  static constexpr int kMantissa = kBf16 ? 7 : 10, kBias = kBf16 ? 127 : 15;
  // A value whose bits are a small integer n equals n * 2^kSubnormalExponent.
  static constexpr int kSubnormalExponent = 1 - kBias - kMantissa;
  static constexpr u32 kBoth = 0x10001, kSigns = 0x80008000;

  MOEKERN_INLINE static constexpr u32 power_of_two(int exponent) {
    const int field = exponent + kBias;
    return (field > 0 ? u32(field) << kMantissa : 1u << (exponent - kSubnormalExponent)) * kBoth;
  }

  MOEKERN_DEVICE static u32 pack(float low, float high) {
    u32 v;
    if constexpr (kBf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(v) : "f"(high), "f"(low));
    if constexpr (!kBf16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(v) : "f"(high), "f"(low));
    return v;
  }

  MOEKERN_DEVICE static float2 unpack(u32 v) {
    if constexpr (kBf16) return {__uint_as_float(v << 16), __uint_as_float(v & 0xffff0000)};
    return __half22float2(bit_cast<__half2>(v));
  }

  MOEKERN_DEVICE static u32 from_e4m3(u32 two_bytes) {
    const u32 halves = bit_cast<u32>(__nv_cvt_fp8x2_to_halfraw2(two_bytes, __NV_E4M3));
    const float2 values = Pairs<Element::F16>::unpack(halves);
    return kBf16 ? pack(values.x, values.y) : halves;
  }

  MOEKERN_DEVICE static u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (kBf16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    if constexpr (!kBf16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  MOEKERN_DEVICE static u32 multiply(u32 a, u32 b) {
#ifdef MOEKERN_SM90_PTX
    if constexpr (kBf16) {
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      return a;
    }
#endif
    return fma(a, b, kSigns);
  }

  // Written so that it folds into the operand selector of the instruction that uses it.
  MOEKERN_DEVICE static u32 broadcast(u32 v, int half) {
    if (half) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(v));
    if (!half) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(v));
    return v;
  }

  // c[0..3] += A (16 x 16) * B (16 x 8). It gives the same bits as wgmma.
  MOEKERN_DEVICE static void mma(float* c, const u32 (&a)[4], u32 b0, u32 b1) {
#define MOEKERN_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kBf16) MOEKERN_MMA("bf16");
    if constexpr (!kBf16) MOEKERN_MMA("f16");
#undef MOEKERN_MMA
  }
};

using Bf16Pairs = Pairs<Element::BF16>;

// c += A (16 x 8) * B (8 x 8), of values that have no more bits than TF32.
MOEKERN_DEVICE void mma_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

}  // namespace moekern::cuda
