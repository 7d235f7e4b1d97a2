// The layout of a GEMM's input rows: zero-padded values, then the sum of each 16, which weights
// with an offset need.
#pragma once

#include "core/layer.h"

namespace moekern::cpu {

MOEKERN_INLINE constexpr i64 staged_sums_offset(Element type, int columns) {
  return i64(round_up(columns, kRowPadding)) * bytes_of(type);
}

// An odd number of cache lines, so that rows fall in different sets.
MOEKERN_INLINE constexpr i64 staged_stride(Element type, int columns) {
  const i64 sums = round_up(columns, kRowPadding) / kPlaneColumns * sizeof(float);
  return round_up(staged_sums_offset(type, columns) + sums, 64) | 64;
}

}  // namespace moekern::cpu
