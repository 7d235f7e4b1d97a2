// The weighted sum of each token's experts.
#include "cuda/passes.h"
#include "cuda/values.cuh"

namespace moekern::cuda {
namespace {

constexpr int kThreads = 256;

// For rows that may be read in whole vectors, which those in the workspace always may.
template <Element kType>
MOEKERN_DEVICE void add_vectors(const LayerCall& call, int token, int column, Values& sum) {
  constexpr int kBatch = 16 / bytes_of(kType);  // loads in flight
#pragma unroll 1
  for (int first = 0; first < call.top_k; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
    // The GEMM has waited for all that is read here.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = first + i;
      rows[i] = slot < call.top_k ? call.row_of(token * call.top_k + slot) : -1;
      if (slot < call.top_k) weights[i] = call.output_weight(token, slot);
    }
    wait_for_previous_kernel();
    uint4 words[kBatch][bytes_of(kType) / 2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const u8* from = row_address(call.fc2.output.data + column * bytes_of(kType), rows[i],
                                   call.fc2.output.stride);
      for (int j = 0; j < bytes_of(kType) / 2; ++j) {
        if (rows[i] >= 0) words[i][j] = __ldcs(reinterpret_cast<const uint4*>(from) + j);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (rows[i] < 0) continue;
      Values terms;
      load_vector<kType>(reinterpret_cast<const u8*>(words[i]), terms);
      for (int c = 0; c < kWidth; ++c) sum[c] = fmaf(weights[i], terms[c], sum[c]);
    }
  }
}

MOEKERN_DEVICE void add_values(const LayerCall& call, int token, int column, Values& sum) {
  const Rows& rows = call.fc2.output;
  const int bytes = bytes_of(rows.type);
#pragma unroll 1
  for (int slot = 0; slot < call.top_k; ++slot) {
    const int row = call.row_of(token * call.top_k + slot);
    if (row < 0) continue;
    Values terms;
    load_values(rows.type, rows.row(row) + column * bytes, bytes, call.hidden() - column, terms);
    for (int c = 0; c < kWidth; ++c)
      sum[c] = fmaf(call.output_weight(token, slot), terms[c], sum[c]);
  }
}

template <void (*kAdd)(const LayerCall&, int, int, Values&)>
__global__ __launch_bounds__(kThreads) void combine_kernel(const __grid_constant__ LayerCall call,
                                                           int first_token, int tokens,
                                                           bool deltas) {
  const u32 index = blockIdx.x * kThreads + threadIdx.x,
            per_token = ceil_div(call.hidden(), kWidth);
  const int token = first_token + index / per_token, column = index % per_token * kWidth;
  if (call.stage == Stage::Combine) wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= first_token + tokens) return;
  if (deltas && call.lora.adapter_of(token) < 0) return wait_for_previous_kernel();
  Values sum = {};
  kAdd(call, token, column, sum);
  u8* const out = call.out_row(token);
  if (!out) return;
  const View to{out + column * call.out.stride[1], {call.out.stride[1]}, call.out.type};
  if (deltas) {
    Values before;
    load_values(to.type, to.data, to.stride[0], call.hidden() - column, before);
    for (int c = 0; c < kWidth; ++c) sum[c] += before[c];
  }
  store_values(to.type, to.data, to.stride[0], call.hidden() - column, sum);
}

void sum_rows(const Launcher& launch, const LayerCall& call, bool deltas) {
  const Rows& rows = call.fc2.output;
  const bool vectors = reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 &&
                       rows.stride % (kWidth * bytes_of(rows.type)) == 0;
  auto kernel = combine_kernel<add_values>;
  if (vectors && rows.type == Element::BF16) kernel = combine_kernel<add_vectors<Element::BF16>>;
  if (vectors && rows.type == Element::F32) kernel = combine_kernel<add_vectors<Element::F32>>;
  const int per_token = ceil_div(call.hidden(), kWidth), most = (1 << 30) / per_token;
  for (int first = 0; first < call.tokens; first += most) {
    const int tokens = lesser(call.tokens - first, most);
    launch(kernel, {ceil_div(tokens * per_token, kThreads), kThreads}, call, first, tokens, deltas);
  }
}

}  // namespace

void combine(const Launcher& launch, const LayerCall& call) { sum_rows(launch, call, false); }

void add_deltas(const Launcher& launch, const LayerCall& call) {
  LayerCall of_deltas = call;
  of_deltas.fc2.output.data = call.lora.deltas;
  sum_rows(launch, of_deltas, true);
}

}  // namespace moekern::cuda
