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

// For a row that the decoder D has multiplied.
template <class D>
MOEKERN_DEVICE Finish finish_of(const LayerCall& call, int fc, int expert, int row, int gain) {
  return {call, fc, expert, row, D::remaining_scale(call.projection(fc).weights, expert, row, gain)};
}

// What restores a row of the input, if it was scaled to fit fp16.
MOEKERN_DEVICE float input_scale(const LayerCall& call, int fc, int row) {
  return fc == kFc2 && call.fc2.input.type == Element::F16 ? __ldcg(call.row_scales + row) : 1;
}

MOEKERN_DEVICE void store_value(Element type, u8* to, float value) {
  if (type == Element::F32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    const u32 pair = type == Element::BF16 ? Bf16Pairs::pack(value, 0) : Pairs<Element::F16>::pack(value, 0);
    *reinterpret_cast<u16*>(to) = pair;
  }
}

}  // namespace moekern::cuda
