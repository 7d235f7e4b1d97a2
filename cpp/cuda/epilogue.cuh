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

// A routing weight on the input comes before FC1's bias, so the activation's pass adds that.
MOEKERN_DEVICE bool adds_bias(const LayerCall& call, int fc) {
  return call.projection(fc).bias && (fc == kFc2 || !call.weight_input);
}

MOEKERN_DEVICE float plain_value(Element type, u32 code) {
  return type == Element::F32    ? value_of(Element::F32, code)
         : type == Element::BF16 ? value_of(Element::BF16, code)
                                 : value_of(Element::F16, code);
}

// For the rows row_at(0), row_at(1) ... that the decoder D multiplies.
template <class D, int kRows, class RowAt>
MOEKERN_DEVICE void finish_rows(Finish (&finish)[kRows], const LayerCall& call, int fc, int expert,
                                const ExpertScales& scales, RowAt row_at) {
  const Projection& p = call.projection(fc);
  const Matrix& m = p.weights;
  const float undo = D::undo(D::gain(scales.bound));
  for (Finish& each : finish) each = {undo * scales.global[0], 0};
  if (!p.bias && scales.global[0] == scales.global[1] && !D::scales_last(m)) return;
  int rows[kRows];
  for (int i = 0; i < kRows; ++i) rows[i] = min(row_at(i), m.rows - 1);
  // The type is chosen once, so that the loads are in flight together.
  u32 codes[kRows];
  const auto read = [&](Element type, auto address) {
    if (type == Element::F32)
      for (int i = 0; i < kRows; ++i) codes[i] = load_code(Element::F32, address(rows[i]));
    if (type == Element::F16 || type == Element::BF16)
      for (int i = 0; i < kRows; ++i) codes[i] = load_code(Element::BF16, address(rows[i]));
    if (type == Element::E8M0)
      for (int i = 0; i < kRows; ++i) codes[i] = *address(rows[i]);
  };
  for (Finish& each : finish) each.factor = undo;
  if (D::scales_last(m)) {
    read(m.scales.type, [&](int row) {
      return m.cells(m.scales, expert, row / kPanelRows) +
             row % kPanelRows * (cell_bytes(m.scales) / kPanelRows);
    });
    for (int i = 0; i < kRows; ++i) {
      finish[i].factor *= m.scales.type == Element::E8M0 ? value_of(Element::E8M0, codes[i])
                                                         : plain_value(m.scales.type, codes[i]);
    }
  }
  for (int i = 0; i < kRows; ++i)
    finish[i].factor *= rows[i] < m.rows / 2 ? scales.global[0] : scales.global[1];
  if (!adds_bias(call, fc)) return;
  read(p.bias.type, [&](int row) { return p.bias.at(expert, row); });
  for (int i = 0; i < kRows; ++i) finish[i].bias = plain_value(p.bias.type, codes[i]);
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
