// Rounds the input of a GEMM for the FP8 tensor cores: e4m3 codes, and a scale for each 128.
#pragma once

#include "cuda/decoder_list.h"
#include "cuda/values.cuh"

namespace moekern::cuda {

constexpr int kFp8GroupLanes = kFp8Group / kRunWidth;

// Two lanes have 32 codes. FP4 weights decode to column 2t + h + (0, 16, 8, 24)[i] at place
// 16h + 4t + i, so their inputs take the same order.
MOEKERN_DEVICE uint4 in_order_of_nibbles(uint4 codes) {
  const bool odd = lane_index() % 2;
  const u32 kept = odd ? 0x7531 : 0x6420, first = odd ? 0x1504 : 0x5140,
            second = odd ? 0x3726 : 0x7362;
  u32 pairs[2][2];  // of columns 16 apart
  for (int i = 0; i < 2; ++i) {
    const u32 low = i ? codes.z : codes.x, high = i ? codes.w : codes.y;
    const u32 own = permute(low, high, kept);
    const u32 other = __shfl_xor_sync(kAllLanes, permute(low, high, kept ^ 0x1111), 1);
    pairs[i][0] = permute(own, other, first), pairs[i][1] = permute(own, other, second);
  }
  return {permute(pairs[0][0], pairs[1][0], 0x5410), permute(pairs[0][0], pairs[1][0], 0x7632),
          permute(pairs[0][1], pairs[1][1], 0x5410), permute(pairs[0][1], pairs[1][1], 0x7632)};
}

// In the workspace a row's codes are padded with zeros, and its scales follow them.
struct Fp8Rows {
  u8* data;
  u32 stride;
  int code_bytes;
  bool for_nibbles;

  MOEKERN_DEVICE explicit Fp8Rows(const Projection& p)
      : data(p.input.data),
        stride(p.input.stride),
        code_bytes(round_up(u32(p.weights.columns), kRowPadding)),
        for_nibbles(p.weights.element() == Element::E2M1) {}

  MOEKERN_DEVICE u8* scale(int column) const {
    return data + code_bytes + u32(column) / kFp8Group * sizeof(float);
  }
};

struct Fp8Run {
  uint4 codes;
  float scale;

  // All lanes call it, and each eight have a group. A static scale of 0 is none.
  MOEKERN_DEVICE Fp8Run(const Fp8Rows& rows, Run run, float static_scale)
      : Fp8Run(rows, run, static_scale, team_peak(run.peak(), kFp8GroupLanes)) {}

  MOEKERN_DEVICE Fp8Run(const Fp8Rows& rows, Run run, float static_scale, float peak) {
    scale = InputRounding{Format::Fp8}.scale(peak, static_scale);
    const float inverse = reciprocal(scale);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) run[i] *= inverse;
    codes = e4m3_codes(run);
    if (rows.for_nibbles) codes = in_order_of_nibbles(codes);
  }

  MOEKERN_DEVICE void store(const Fp8Rows& rows, int row, int column) const {
    if (column >= rows.code_bytes) return;
    *reinterpret_cast<uint4*>(row_address(rows.data + column, row, rows.stride)) = codes;
    if (column % kFp8Group == 0)
      *reinterpret_cast<float*>(row_address(rows.scale(column), row, rows.stride)) = scale;
  }
};

}  // namespace moekern::cuda
