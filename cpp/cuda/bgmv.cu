// Each token's product with its own adapter.
#include "cuda/adapters.cuh"
#include "cuda/passes.h"

namespace moekern::cuda {
namespace {

// A block gives one row of the result to each thread.
struct Share {
  int token, first_slot, end_slot, first_row, rows;

  MOEKERN_DEVICE explicit Share(const BgmvCall& call) {
    const int outputs = call.sums ? 1 : call.top_k;
    token = blockIdx.x / outputs, first_slot = blockIdx.x % outputs;
    end_slot = call.sums ? call.top_k : first_slot + 1;
    first_row = blockIdx.y * kAdapterThreads;
    rows = min(call.matrices.rows - first_row, kAdapterThreads);
  }

  MOEKERN_DEVICE void store(const BgmvCall& call, float total) const {
    if (threadIdx.x >= rows) return;
    store_value(call.out.type, call.out.at(token, first_slot, first_row + threadIdx.x), total);
  }
};

template <int kBytes>
__global__ __launch_bounds__(kAdapterThreads,
                             3) void long_rows_kernel(const __grid_constant__ BgmvCall call) {
  __shared__ PartialSums partial;
  __shared__ float totals[kAdapterThreads];
  const Share share(call);
  totals[threadIdx.x] = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int adapter = call.adapter_of(share.token);
#pragma unroll 1
  for (int slot = share.first_slot; adapter >= 0 && slot < share.end_slot; ++slot) {
    const int expert = call.expert_of(share.token, slot);
    if (expert < 0) continue;
    const float weight = call.topk_weights.load_or(1, share.token, slot);
    shrink<kBytes, kBytes>(call.matrices.at(adapter, expert).slice(share.first_row, share.rows),
                           call.input(share.token, slot), partial,
                           [&](int row, int vector, float sum) {
                             if (vector == 0) totals[row] = fmaf(weight, sum, totals[row]);
                           });
  }
  share.store(call, totals[threadIdx.x]);
}

MOEKERN_DEVICE void add_dot(float& sum, const Values& values, const float* shared_input) {
  Values input;
  load_vector<Element::F32>(reinterpret_cast<const u8*>(shared_input), input);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sum = fmaf(values[i], input[i], sum);
}

// What a block fetches at once: a slot for each warp.
struct Slots {
  alignas(16) float inputs[kAdapterWarps][kMaxLoraRank];
  float weights[kAdapterWarps];
  int experts[kAdapterWarps];
};

template <int kBytes>
__global__ __launch_bounds__(kAdapterThreads,
                             4) void short_rows_kernel(const __grid_constant__ BgmvCall call) {
  __shared__ Slots slots;
  constexpr int kAtOnce = kBytes == kAnyLayout ? 1 : 4;
  const Share share(call);
  const Adapters& m = call.matrices;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int adapter = call.adapter_of(share.token), warp = threadIdx.x / 32;
  const int row = share.first_row + min(threadIdx.x, share.rows - 1);
  float total = 0;
#pragma unroll 1
  for (int first = share.first_slot; first < share.end_slot; first += kAdapterWarps) {
    const int slot = min(first + warp, share.end_slot - 1);
    const int expert = call.expert_of(share.token, slot);
    const float weight = call.topk_weights.load_or(1, share.token, slot);
    if (adapter < 0) break;
    __syncthreads();
    if (lane_index() == 0)
      slots.experts[warp] = slot == first + warp ? expert : -1, slots.weights[warp] = weight;
#pragma unroll 1
    for (int i = lane_index(); expert >= 0 && i < round_up(m.columns, 2 * kWidth); i += 32)
      slots.inputs[warp][i] = i < m.columns ? call.x.load(share.token, slot, i) : 0;
    __syncthreads();
#pragma unroll 1
    for (int next = 0; next < min(share.end_slot - first, kAdapterWarps); next += kAtOnce) {
      float sums[kAtOnce] = {};
#pragma unroll 1
      for (int column = 0; column < m.columns; column += 2 * kWidth) {
        Piece<kBytes> pieces[2 * kAtOnce];
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          pieces[i].fetch(m.at(adapter, max(slots.experts[next + i / 2], 0)), row,
                          column + i % 2 * kWidth);
        }
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          Values values;
          pieces[i].unpack(m.values.type, values);
          add_dot(sums[i / 2], values, slots.inputs[next + i / 2] + column + i % 2 * kWidth);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (slots.experts[next + i] >= 0) total = fmaf(slots.weights[next + i], sums[i], total);
      }
    }
  }
  share.store(call, total);
}

}  // namespace

void run_job(const Launcher& launch, const BgmvCall& call) {
  const Adapters& m = call.matrices;
  const Geometry geometry{i64(call.tokens) * (call.sums ? 1 : call.top_k), kAdapterThreads, 0, 1,
                          ceil_div(m.rows, kAdapterThreads)};
  if (m.columns <= kMaxLoraRank && m.experts > 0) {
    return launch(has_short_vectors(m) ? short_rows_kernel<2> : short_rows_kernel<kAnyLayout>,
                  geometry, call);
  }
  const View& x = call.x;
  const bool vectors = has_short_vectors(m) && bits_of(x.type) == 16 && x.stride[1] % 16 == 0 &&
                       has_aligned_rows({x.data, {x.stride[0], x.stride[2]}, x.type}, m.columns);
  launch(vectors ? long_rows_kernel<2> : long_rows_kernel<kAnyLayout>, geometry, call);
}

}  // namespace moekern::cuda
