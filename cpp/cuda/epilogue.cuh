// From a GEMM's sums to its output. Every kernel goes through here, so all give the same bits.
#pragma once

#include "core/layer.h"
#include "cuda/ptx/pairs.cuh"

namespace moekern::cuda {

// For one row of the weights.
struct Finish {
  float factor = 0, bias = 0;

  Finish() = default;
  // Where the activation has its own pass, that pass adds FC1's bias.
  MOEKERN_DEVICE Finish(const LayerCall& call, int fc, int expert, int row, float unscale) {
    const Projection& p = call.projection(fc);
    if (row >= p.weights.rows) return;
    factor = unscale * p.weights.row_factor(expert, row);
    if (fc == kFc2 || call.fused_activation) bias = p.bias.load_or(0, expert, row);
  }

  MOEKERN_DEVICE float operator()(float sum) const { return fmaf(sum, factor, bias); }
};

// For the rows row_at(0), row_at(1) ... that the decoder D has multiplied.
template <class D, int kRows, class RowAt>
MOEKERN_DEVICE void finish_rows(Finish (&finish)[kRows], const LayerCall& call, int fc, int expert,
                                int gain, RowAt row_at) {
  const Projection& p = call.projection(fc);
  const Matrix& m = p.weights;
  for (Finish& each : finish) each.factor = D::undo(gain), each.bias = 0;
  if (!p.bias && !m.global_scale && !D::scales_last(m)) return;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = min(row_at(i), m.rows - 1);
    finish[i] = Finish(call, fc, expert, row,
                       finish[i].factor * (D::scales_last(m) ? D::only_scale(m, expert, row) : 1));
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
