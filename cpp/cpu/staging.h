// What the CPU keeps in the workspace.
#pragma once

#include "core/layer.h"

namespace moekern::cpu {

// A row of a GEMM's input is zero-padded values, then a record for each plane of 16.
struct PlaneRecord {
  float sum;  // of its values, which weights with an offset need
  // For int8 only, in the first plane of a segment: what its integer sum starts from, so that the
  // weights may stay unsigned, and the scale of its values.
  u32 start;
  float scale;
};

MOEKERN_INLINE constexpr i64 records_offset(Element type, int columns) {
  return i64(round_up(columns, kRowPadding)) * bytes_of(type);
}

// An odd number of cache lines, so that rows fall in different sets.
MOEKERN_INLINE constexpr i64 staged_stride(Element type, int columns) {
  const i64 records = round_up(columns, kRowPadding) / kPlaneColumns * sizeof(PlaneRecord);
  return round_up(records_offset(type, columns) + records, 64) | 64;
}

constexpr int kTileTokens = 120;

// FC1 and the activation take turns, on waves of tiles whose raw output stays in the cache.
MOEKERN_INLINE constexpr int wave_rows(i64 raw_stride) {
  return greater<i64>((4 << 20) / raw_stride, kTileTokens);
}

}  // namespace moekern::cpu
