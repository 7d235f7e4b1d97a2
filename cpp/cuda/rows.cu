// The passes that work along rows: staging a GEMM's input, and the final weighted sum.
#include "cuda/epilogue.cuh"
#include "cuda/passes.h"

namespace moekern::cuda {
namespace {

constexpr int kWidth = 8;  // columns per thread
using Values = float[kWidth];

MOEKERN_DEVICE bool is_vector(Element type, const u8* address, i64 stride, int count) {
  return count >= kWidth && stride == bytes_of(type) &&
         reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

template <Element kType>
MOEKERN_DEVICE void load_vector(const u8* from, Values& values) {
  if constexpr (kType == Element::F32) {
    const float4 halves[] = {reinterpret_cast<const float4*>(from)[0],
                             reinterpret_cast<const float4*>(from)[1]};
    memcpy(values, halves, sizeof values);
  } else {
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    using P = Pairs<kType>;
    const float2 pairs[] = {P::unpack(words.x), P::unpack(words.y), P::unpack(words.z),
                            P::unpack(words.w)};
    memcpy(values, pairs, sizeof values);
  }
}

// Values from `count` on are zero.
MOEKERN_DEVICE void load_values(Element type, const u8* from, i64 stride, int count,
                                Values& values) {
  if (is_vector(type, from, stride, count)) {
    return with_plain(type, [&](auto tag) { load_vector<decltype(tag)::kValue>(from, values); });
  }
  const View view{const_cast<u8*>(from), {stride}, type};
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = i < count ? view.load(i) : 0;
}

MOEKERN_DEVICE void store_values(Element type, u8* to, i64 stride, int count, const Values& v) {
  if (!is_vector(type, to, stride, count)) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) store_value(type, to + i * stride, v[i]);
    }
  } else if (type == Element::F32) {
    reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    with_element<Element::BF16, Element::F16>(type, [&](auto tag) {
      using P = Pairs<decltype(tag)::kValue>;
      *reinterpret_cast<uint4*>(to) = {P::pack(v[0], v[1]), P::pack(v[2], v[3]),
                                       P::pack(v[4], v[5]), P::pack(v[6], v[7])};
    });
  }
}

MOEKERN_DEVICE float block_peak(u32 bits) {
  __shared__ u32 warp_peaks[32];
  bits = __reduce_max_sync(kAllLanes, bits);
  if (lane_index() == 0) warp_peaks[threadIdx.x / 32] = bits;
  __syncthreads();
  return __uint_as_float(
      __reduce_max_sync(kAllLanes, lane_index() < blockDim.x / 32 ? warp_peaks[lane_index()] : 0));
}

// One block writes a row of a projection's input. produce(column, count, values) gives its values.
template <class Produce>
MOEKERN_DEVICE void stage_row(const LayerCall& call, int fc, int expert, int row, Produce produce) {
  const Projection& to = call.projection(fc);
  const InputRounding rounding = to.rounding;
  const int width = to.weights.columns, step = kWidth * blockDim.x, bytes = bytes_of(to.input.type);
  const bool fit_fp16 = fc == kFc2 && to.input.type == Element::F16;
  float outer = to.input_scale.load_or(0, expert), gain = 1;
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
      u32 peak = __float_as_uint(peak_of(values, kWidth));
      row_peak = max(row_peak, peak);
      if (measuring) continue;
      if (rounding) {
        for (int lanes = 1; kWidth * lanes < rounding.group(); lanes *= 2)
          peak = max(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
        rounding.round(values, kWidth, rounding.scale(__uint_as_float(peak), outer));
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

MOEKERN_DEVICE int row_of(const LayerCall& call, int route) {
  return call.sorting.row_of_route ? call.sorting.row_of_route[route] : route;
}

__global__ void stage_input_kernel(const __grid_constant__ LayerCall call) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool per_row = call.input_per_row();
  const int token = per_row ? blockIdx.x / call.top_k : blockIdx.x,
            expert = per_row ? call.expert_of(blockIdx.x) : 0;
  if (expert < 0) return;
  stage_row(call, kFc1, expert, per_row ? row_of(call, blockIdx.x) : token,
            [&](int column, int count, Values& values) {
              load_values(call.x.type, call.x.at(token, column), call.x.stride[1], count, values);
            });
}

__global__ void stage_intermediate_kernel(const __grid_constant__ LayerCall call) {
  let_next_kernel_start();  // FC1 has waited for all that FC2 reads early
  wait_for_previous_kernel();
  const int route = blockIdx.x, expert = call.expert_of(route), inner = call.inner();
  if (expert < 0) return;
  const Activation& activation = call.activation;
  const View& bias = call.fc1.bias;
  const int row = row_of(call, route), step = activation.column_step();
  const float weight = call.input_weight(route);
  const auto read = [&](int first, int count, Values& values) {
    Values added = {};
    load_values(Element::F32, call.fc1.output.row(row) + first * sizeof(float),
                step * sizeof(float), count, values);
    if (bias) load_values(bias.type, bias.at(expert, first), step * bias.stride[1], count, added);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = fmaf(values[i], weight, added[i]);
  };
  stage_row(call, kFc2, expert, row, [&](int column, int count, Values& gate) {
    Values up = {};
    read(activation.gate_row(column, inner), count, gate);
    if (activation.gated()) read(activation.up_row(column, inner), count, up);
    activate(activation.type, gate, up, activation.values(expert));
  });
}

constexpr int kCombineThreads = 256;

template <Element kType>
__global__ __launch_bounds__(kCombineThreads) void combine_kernel(
    const __grid_constant__ LayerCall call) {
  constexpr int kBatch = 4;  // loads in flight
  const u32 index = blockIdx.x * kCombineThreads + threadIdx.x,
            per_token = ceil_div(call.hidden(), kWidth);
  const int token = index / per_token, column = index % per_token * kWidth;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= call.tokens) return;
  Values sum = {};
#pragma unroll 1
  for (int first = 0; first < call.top_k; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
    Values terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = min(first + i, call.top_k - 1);
      rows[i] = first + i < call.top_k ? call.sorting.row_of_route[token * call.top_k + slot] : -1;
      weights[i] = call.output_weight(token, slot);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      load_vector<kType>(call.fc2.output.row(max(rows[i], 0)) + column * bytes_of(kType), terms[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kWidth; ++i) {
      const int slot = i / kWidth, c = i % kWidth;
      if (rows[slot] >= 0) sum[c] = fmaf(weights[slot], terms[slot][c], sum[c]);
    }
  }
  store_values(call.out.type, call.out.at(token, column), call.out.stride[1],
               call.hidden() - column, sum);
}

int threads_for(int columns) { return lesser(round_up(ceil_div(columns, kWidth), 32), 512); }

}  // namespace

void stage_input(const Launcher& launch, const LayerCall& call) {
  launch(stage_input_kernel,
         {call.input_per_row() ? call.routes() : call.tokens, threads_for(call.hidden())}, call);
}

void stage_intermediate(const Launcher& launch, const LayerCall& call) {
  launch(stage_intermediate_kernel, {call.routes(), threads_for(call.inner())}, call);
}

void combine(const Launcher& launch, const LayerCall& call) {
  const i64 threads = i64(call.tokens) * ceil_div(call.hidden(), kWidth);
  const auto kernel = call.fc2.output.type == Element::BF16 ? combine_kernel<Element::BF16>
                                                            : combine_kernel<Element::F32>;
  launch(kernel, {ceil_div(threads, kCombineThreads), kCombineThreads}, call);
}

}  // namespace moekern::cuda
