// A row of a GEMM's input, rounded as that GEMM takes it.
#pragma once

#include "cuda/fp8_input.cuh"

namespace moekern::cuda {

// One block writes a row of a projection's input. produce(column, count, values) gives its values.
// So does produce_run(column, count), with zeros from `count` on.
template <class Produce, class ProduceRun>
MOEKERN_DEVICE void stage_row(const LayerCall& call, int fc, int expert, int row, Produce produce,
                              ProduceRun produce_run) {
  const Projection& to = call.projection(fc);
  const InputRounding rounding = to.rounding;
  const int width = to.weights.columns, step = kWidth * blockDim.x, bytes = bytes_of(to.input.type);
  const bool fit_fp16 = fc == kFc2 && to.input.type == Element::F16;
  float outer = to.input_scale.load_or(0, expert), gain = 1;
  if (to.input.type == Element::E4M3) {
    const Fp8Rows rows(to);
#pragma unroll 1
    for (int first = 0; first < width; first += kRunWidth * blockDim.x) {
      const int column = first + kRunWidth * threadIdx.x;
      Fp8Run(rows, produce_run(column, width - column), outer).store(rows, row, column);
    }
    return;
  }
  u32 row_peak = 0;
  Values values;
  // The first pass, if there is one, only finds the row's peak.
  const bool two_passes = fit_fp16 || (rounding.needs_row_peak() && !to.input_scale);
#pragma unroll 1
  for (bool measuring = two_passes;; measuring = false) {
#pragma unroll 1
    for (int first = 0; first < width; first += step) {
      const int column = first + kWidth * threadIdx.x, count = width - column;
      if (measuring || !two_passes || width > step) produce(column, count, values);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = i < count ? values[i] * gain : 0;

      const float peak = peak_of(values, kWidth);
      row_peak = max(row_peak, __float_as_uint(peak));
      if (measuring) continue;
      if (rounding) {
        rounding.round(values, kWidth,
                       rounding.scale(team_peak(peak, rounding.group() / kWidth), outer));
      }
      if (count > 0)
        store_values(to.input.type, to.input.row(row) + column * bytes, bytes, kWidth, values);
    }
    if (!measuring) return;
    const float peak = block_peak(row_peak);
    if (fit_fp16) {
      const int exponent = is_finite(peak) ? max(exponent_of(peak) - 14, -126) : 0;
      gain = power_of_two(-exponent);
      if (threadIdx.x == 0) call.row_scales[row] = power_of_two(exponent);
    } else {
      outer = global_scale_for(traits(rounding.format), peak);
    }
  }
}

// produce(column, count, values) gives the intermediate.
template <class Produce>
MOEKERN_DEVICE void stage_intermediate_row(const LayerCall& call, int expert, int row,
                                           Produce produce) {
  stage_row(call, kFc2, expert, row, produce, [&](int column, int count) {
    Run run;
    for (int i = 0; i < 2; ++i) produce(column + i * kWidth, count - i * kWidth, run.halves[i]);
    // Through bf16, as in the GEMMs' epilogues.
    for (int i = 0; i < kRunWidth; ++i)
      run[i] = i < count ? Bf16Pairs::unpack(Bf16Pairs::pack(run[i], 0)).x : 0;
    return run;
  });
}

// The intermediate of one route, from FC1's raw output.
struct Activated {
  const LayerCall& call;
  int route, expert, row;
  float* raw;  // FC1's output

  MOEKERN_DEVICE Activated(const LayerCall& call, int route, int expert, int row)
      : call(call), route(route), expert(expert), row(row), raw(call.fc1.output.row<float>(row)) {}
  MOEKERN_DEVICE Activated(const LayerCall& call, int route)
      : Activated(call, route, call.expert_of(route), call.row_of(route)) {}

  // adjust(sums) may change those of the gate and the up projection before they are used.
  template <class Adjust>
  MOEKERN_DEVICE void operator()(int column, int count, Values& result, Adjust adjust) const {
    const Activation& activation = call.activation;
    const View& bias = call.fc1.bias;
    const int step = activation.column_step(), first[] = {activation.gate_row(column, call.inner()),
                                                          activation.up_row(column, call.inner())};
    const int counts[] = {count, activation.gated() ? count : 0};
    Values sums[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_values(Element::F32, reinterpret_cast<const u8*>(raw + first[i]), step * sizeof(float),
                  counts[i], sums[i]);
    }
    adjust(sums);
#pragma unroll
    for (int i = 0; call.weight_input && i < 2; ++i) {
      Values added;
      load_values(bias.type, bias.at(expert, first[i]), step * bias.stride[1], bias ? counts[i] : 0,
                  added);
      const float weight = call.input_weight(route);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sums[i][c] = fmaf(sums[i][c], weight, added[c]);
    }
    activate(activation.type, sums[0], sums[1], activation.values(expert));
    memcpy(result, sums[0], sizeof result);
  }
  MOEKERN_DEVICE void operator()(int column, int count, Values& result) const {
    (*this)(column, count, result, [](auto&) {});
  }

  // Zeros for a route that is skipped.
  MOEKERN_DEVICE void store(const View& to) const {
#pragma unroll 1
    for (int column = kWidth * threadIdx.x; column < call.inner(); column += kWidth * blockDim.x) {
      Values values = {};
      if (expert >= 0) (*this)(column, call.inner() - column, values);
      store_values(to.type, to.at(column), to.stride[0], call.inner() - column, values);
    }
  }
};

struct Stored {
  View values;

  MOEKERN_DEVICE void operator()(int column, int count, Values& to) const {
    load_values(values.type, values.at(column), values.stride[0], count, to);
  }
};

}  // namespace moekern::cuda
