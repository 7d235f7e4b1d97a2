// What every formula that is shared by the host and the device needs.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Always inlined, so that no copy compiled for a wide instruction set reaches the linker.
#ifdef __CUDACC__
#define MOEKERN_INLINE __host__ __device__ __forceinline__
#else
#define MOEKERN_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define MOEKERN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define MOEKERN_UNROLL
#else
#define MOEKERN_UNROLL _Pragma("GCC unroll 64")
#endif

// For code that nvcc would otherwise take minutes to copy and unroll, to no gain.
#ifdef __CUDA_ARCH__
#define MOEKERN_OUTLINED_ON_GPU __host__ __device__ inline __noinline__
#define MOEKERN_ROLLED_ON_GPU _Pragma("unroll 1")
#else
#define MOEKERN_OUTLINED_ON_GPU MOEKERN_INLINE
#define MOEKERN_ROLLED_ON_GPU
#endif

namespace moekern {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

template <class T>
MOEKERN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MOEKERN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T, class U>
MOEKERN_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}
template <class T, class U>
MOEKERN_INLINE constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

template <class To, class From>
MOEKERN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// For exponents from -126 to 127.
MOEKERN_INLINE float power_of_two(int exponent) {
  return bit_cast<float>(u32(127 + exponent) << 23);
}
MOEKERN_INLINE int exponent_of(float value) { return int(bit_cast<u32>(value) >> 23 & 255) - 127; }

// Orders magnitudes as integers do, with NaN above infinity, so that a maximum keeps a NaN.
MOEKERN_INLINE u32 magnitude_bits(float value) { return bit_cast<u32>(value) & 0x7fffffff; }
MOEKERN_INLINE bool is_finite(float value) { return magnitude_bits(value) < 0x7f800000; }

// To the nearest integer, ties to even, for magnitudes under 2^22. Unlike rint, it vectorises.
MOEKERN_INLINE float round_to_integer(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

}  // namespace moekern
