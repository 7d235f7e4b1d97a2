// Elementary functions, written once for floats and for the CPU's vectors of floats.
#pragma once

#include "core/base.h"

namespace moekern {

template <class F>
MOEKERN_INLINE F splat(float value) {
  return value - F{};
}

// Rounds to within two units of the last place. Gives 0 under 2^-126, and keeps NaN.
template <class F>
MOEKERN_INLINE F exp2_of(F x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  using Mask = decltype(+(x < x));  // an int, or a vector of them
  x = x > 128.f ? splat<F>(128) : x;
  x = x < -127.f ? splat<F>(-127) : x;
  const F shifted = x + (0x1.8p23f + 127), r = x - (shifted - (0x1.8p23f + 127));
  F sum = r * 0.000153707155f + 0.00133998578f;
  sum = (((sum * r + 0.00961837328f) * r + 0.0555032901f) * r + 0.240226485f) * r + 0.693147206f;
  return (sum * r + 1.f) * bit_cast<F>((bit_cast<Mask>(shifted) & 255) << 23);
#endif
}

template <class F>
MOEKERN_INLINE F reciprocal(F x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.f / x;
#endif
}

constexpr float kLog2E = 1.44269504f;

template <class F>
MOEKERN_INLINE F sigmoid(F x) {
  return reciprocal(exp2_of(x * -kLog2E) + 1.f);
}

template <class F>
MOEKERN_INLINE F tanh_of(F x) {
  // Near zero the exponential form cancels, so the Taylor series takes over.
  const F square = x * x;
  F series = square * (62.f / 2835) - 17.f / 315;
  series = ((series * square + 2.f / 15) * square - 1.f / 3) * square * x + x;
  return square < 0.0625f ? series : sigmoid(x + x) * 2.f - 1.f;
}

// The standard normal distribution function. Its tail is a least-squares fit, good to 3e-7.
template <class F>
MOEKERN_INLINE F normal_cdf(F x) {
  const F t = reciprocal((x < 0.f ? -x : x) * 0.25f + 1.f);
  F fit = ((t * 0.0264115054f - 0.156393155f) * t + 0.304023594f) * t - 0.215396836f;
  fit = ((fit * t + 0.208803162f) * t + 0.0297502931f) * t + 0.104606614f;
  fit = (fit * t + 0.0983893797f) * t + 0.0998053998f;
  const F tail = exp2_of(x * x * (-0.5f * kLog2E)) * t * fit;
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace moekern
