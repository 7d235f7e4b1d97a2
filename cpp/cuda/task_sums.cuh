// Gathers a streaming task's sums: from the warps that have split its K, and from a wgmma's
// columns.
#pragma once

#include "cuda/panel_stream.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

// Returns whether this is the first part, which goes on with the task.
MOEKERN_DEVICE bool meet_parts(const StreamShape& shape, const Share& share) {
  constexpr int kFirstBarrier = 8;  // those below join gate and up
  sync_warps(kFirstBarrier + share.taker, shape.parts);
  return share.part == 0;
}

// Adds the other parts' sums to those of the first, in order.
MOEKERN_DEVICE bool add_parts(u8* shared, const StreamShape& shape, const Share& share,
                              float (&sum)[4]) {
  float4* const sums = reinterpret_cast<float4*>(shared + shape.sums_at) + threadIdx.x;
  if (share.part > 0) *sums = {sum[0], sum[1], sum[2], sum[3]};
  const bool first = meet_parts(shape, share);
  for (int part = 1; first && part < shape.parts; ++part) {
    const float4 other = sums[part * 32 * shape.takers.value];
    sum[0] += other.x, sum[1] += other.y, sum[2] += other.z, sum[3] += other.w;
  }
  return meet_parts(shape, share);  // the next task's sums take the same place
}

// In FP8 each group has sums of its own. One token's are kept apart and added in the usual order,
// so a split changes no bit.
class SplitGroups {
 public:
  // `column` is the wgmma's for this part of the task's input.
  MOEKERN_DEVICE SplitGroups(u8* shared, const StreamShape& shape, const Share& share, int column)
      : kept_(reinterpret_cast<KeptGroup*>(shared + shape.kept_at) +
              share.taker * shape.groups.value),
        column_(column) {}

  template <class Weights>
  MOEKERN_DEVICE void keep(int group, float* sums, const Weights& weights, u32 token_scales) const {
    pin<kFp8StreamRoutes / 2>(sums);
    weights.template restore<kFp8StreamRoutes>(sums);
    const float scale =
        weights.times_scale(__uint_as_float(load_shared_32(token_scales + 4 * column_)));
    const auto own = [&](int row) {
      const float* const s = sums + 2 * row;
      return column_ & 8 ? (column_ & 1 ? s[5] : s[4]) : (column_ & 1 ? s[1] : s[0]);
    };
    const int holder = column_ / 2 % 4;
    if (lane_index() % 4 == holder) kept_[group].pairs[lane_index() / 4] = {own(0), own(1)};
    if (lane_index() == holder) kept_[group].scale = scale;
  }

  MOEKERN_DEVICE void add(float (&sum)[4], int columns) const {
    const int groups = ceil_div(u32(columns), kFp8Group);
#pragma unroll 8
    for (int group = 0; group < groups; ++group) {
      const float2 pair = kept_[group].pairs[lane_index() / 4];
      sum[0] = fmaf(pair.x, kept_[group].scale, sum[0]);
      sum[2] = fmaf(pair.y, kept_[group].scale, sum[2]);
    }
  }

 private:
  KeptGroup* kept_;
  int column_;
};

// From the sums for all input rows to those for a tile's. `input` is the row for column lane % 8.
MOEKERN_DEVICE void pick_columns(float (&sum)[4], const float (&all)[kFp8StreamRoutes / 2],
                                 int input) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = __shfl_sync(kAllLanes, input, lane_index() % 4 * 2 + i % 2);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float value =
          __shfl_sync(kAllLanes, all[j / 2 * 4 + i / 2 * 2 + j % 2], row % 8 / 2, 4);
      if (row / 8 * 2 + row % 2 == j) sum[i] = value;
    }
  }
}

// Returns whether this warp has a task's whole sums.
template <class D>
MOEKERN_DEVICE bool sum_in_fp8(u8* shared, float (&sum)[4], const Matrix& m,
                               const StreamShape& shape, PanelStream<D>& stream, int input,
                               int gain, bool has_task) {
  const Share& share = stream.share();
  if (share.splits) {
    const SplitGroups split(shared, shape, share, input * shape.parts + share.part);
    stream.multiply_fp8(gain, has_task, [&](auto&&... group) { split.keep(group...); });
    if (!has_task || !meet_parts(shape, share)) return false;
    split.add(sum, m.columns);
    return true;
  }
  float all[kFp8StreamRoutes / 2] = {};
  stream.multiply_fp8(gain, has_task, [&](int, float* sums, const auto& weights, u32 scales) {
    add_fp8_group<kFp8StreamRoutes>(all, sums, weights, scales);
  });
  if (has_task) pick_columns(sum, all, input);
  return has_task;
}

}  // namespace moekern::cuda::MOEKERN_ARCH
