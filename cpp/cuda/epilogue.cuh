// From a GEMM's sums to its output. Every kernel goes through here, so all give the same bits.
#pragma once

#include "core/layer.h"
#include "cuda/decoder_list.h"
#include "cuda/ptx/pairs.cuh"

namespace moekern::cuda {

// For one row of the weights.
struct Finish {
  float factor, bias;

  MOEKERN_DEVICE float operator()(float sum) const { return fmaf(sum, factor, bias); }
};

// Where the activation has its own pass, that pass adds FC1's bias.
MOEKERN_DEVICE float bias_of(const LayerCall& call, int fc, int expert, int row) {
  return fc == kFc2 || call.fused_activation ? call.projection(fc).bias.load_or(0, expert, row) : 0;
}

// For the rows row_at(0), row_at(1) ... that the decoder D has multiplied.
template <class D, int kRows, class RowAt>
MOEKERN_DEVICE void finish_rows(Finish (&finish)[kRows], const LayerCall& call, int fc, int expert,
                                const ExpertScales& scales, RowAt row_at) {
  const Projection& p = call.projection(fc);
  const Matrix& m = p.weights;
  const float undo = D::undo(D::gain(scales.bound));
  for (Finish& each : finish) each = {undo * scales.global[0], 0};
  if (!p.bias && scales.global[0] == scales.global[1] && !D::scales_last(m)) return;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = min(row_at(i), m.rows - 1);
    const float own = D::scales_last(m) ? D::only_scale(m, expert, row) : 1;
    finish[i] = {undo * own * (row < m.rows / 2 ? scales.global[0] : scales.global[1]),
                 bias_of(call, fc, expert, row)};
  }
}

// What restores a row of the input, if it was scaled to fit fp16.
MOEKERN_DEVICE float input_scale(const LayerCall& call, int fc, int row) {
  return fc == kFc2 && call.fc2.input.type == Element::F16 ? __ldcg(call.row_scales + row) : 1;
}

MOEKERN_DEVICE void store_value(Element type, u8* to, float value) {
  if (type == Element::F32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    const u32 pair =
        type == Element::BF16 ? Bf16Pairs::pack(value, 0) : Pairs<Element::F16>::pack(value, 0);
    *reinterpret_cast<u16*>(to) = pair;
  }
}

}  // namespace moekern::cuda
