// Stores a slice of the tiled kernel's sums.
#pragma once

#include "cuda/fp8_input.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tiled_ring.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

// A thread has two of every eight tokens.
MOEKERN_DEVICE int token_of(int i) { return i / 2 * 8 + i % 2; }

// A thread's finished sums, for four rows of the weights.
template <class D>
struct Results {
  static constexpr int kTokens = Stage<D>::kMaxTokens / 4;

  const Sums<D>& sums;
  Finish finish[4];
  int tile_rows;
  int first_row, rows;  // of tokens, counted from this thread's first
  int column;           // the first of its rows of weights, if they are adjacent

  MOEKERN_DEVICE bool ends_before(int i) const { return i % 4 == 0 && token_of(i) >= tile_rows; }
  MOEKERN_DEVICE float operator()(int row, int i, float scale = 1) const {
    return finish[row](sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2] * scale);
  }
};

template <class D>
MOEKERN_DEVICE void store_bf16(const Results<D>& r, const Rows& output) {
  const int rows = 2 * r.column < output.stride ? r.rows : 0;
  u8* to = output.row(r.first_row) + 2 * r.column;
#pragma unroll
  for (int i = 0; i < r.kTokens; ++i) {
    if (r.ends_before(i)) break;
    u32 pairs[] = {Bf16Pairs::pack(r(0, i), r(1, i)), Bf16Pairs::pack(r(2, i), r(3, i))};
    pin(pairs);  // keeps the arithmetic out of the branch
    if (token_of(i) < rows)
      *reinterpret_cast<uint2*>(row_address(to, token_of(i), output.stride)) = {pairs[0], pairs[1]};
  }
}

template <class D>
MOEKERN_DEVICE void store_float32(const LayerCall& call, int fc, const Results<D>& r) {
  const Rows& output = call.projection(fc).output;
  const int rows = 4 * r.column < output.stride ? r.rows : 0;
  u8* to = output.row(r.first_row) + 4 * r.column;
#pragma unroll
  for (int i = 0; i < r.kTokens; ++i) {
    if (r.ends_before(i)) break;
    if (token_of(i) >= rows) continue;
    const float scale =
        D::kOperand == Element::F16 ? input_scale(call, fc, r.first_row + token_of(i)) : 1;
    *reinterpret_cast<float4*>(row_address(to, token_of(i), output.stride)) = {
        r(0, i, scale), r(1, i, scale), r(2, i, scale), r(3, i, scale)};
  }
}

// A thread's four rows, by its four of 16 tokens.
struct Patch {
  float value[4][4];
};

// Registers cannot be indexed, so the loop over a tile is unrolled, and this is called from it.
// It stores two columns in bf16 for each token under `rows`, or four if there is no gate.
template <class Address>
__device__ __noinline__ void store_patch(const Slot& slot, bool plain_swiglu, Patch patch,
                                         Address to, u32 stride, int rows) {
  __builtin_assume(__isShared(&slot));
  float gate[8], up[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    gate[i] = patch.value[i % 2][i / 2], up[i] = patch.value[2 + i % 2][i / 2];
  const auto store = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      u32 pair[] = {Bf16Pairs::pack(gate[2 * i], gate[2 * i + 1])};
      pin(pair);
      if constexpr (std::is_pointer_v<Address>) {
        if (token_of(i) < rows)
          *reinterpret_cast<u32*>(row_address(to, token_of(i), stride)) = *pair;
      } else {
        store_shared(to + token_of(i) * kStagedRowBytes, rows > 0 ? *pair : 0);
      }
    }
  };
  // The commonest is spared the loads and the jump through a table.
  if (plain_swiglu) {
    // Short of registers, ptxas would finish each value before it starts the next.
    for (float g : gate) asm volatile("" ::"f"(g * -kLog2E));
    keep_order();
    activate(ActivationType::Swiglu, gate, up, {});
  } else {
    for (int i = 0; slot.gate_layout == GateLayout::Interleaved && i < 8; i += 2) {
      const float second_gate = up[i];
      up[i] = gate[i + 1], gate[i + 1] = second_gate;
    }
#pragma unroll 1
    for (bool more = slot.gate_layout == GateLayout::None;; more = false, to += 4) {
      const ActivationValues values = slot.activation;
      if (slot.activation_type == ActivationType::SwigluBias) {
        for (float g : gate)
          asm volatile("" ::"f"(at_most(g, values.limit) * values.alpha * -kLog2E));
        keep_order();
        activate(ActivationType::SwigluBias, gate, up, values);
        break;
      }
      activate(slot.activation_type, gate, up, values);
      if (!more) break;
      store();
      memcpy(gate, up, sizeof up);
    }
  }
  store();
}

// A group of 128 columns spans the warps, so they meet in shared memory to round it.
__device__ __noinline__ inline void round_staged(const Slot& slot, u32 staged, int first_token,
                                                 int first_column) {
  __builtin_assume(__isShared(&slot));
  const Fp8Rows output = slot.output;
  const int first_row = slot.job.first_row + first_token, rows = slot.job.rows - first_token;
  const int width = warp_uniform(slot.gate_layout == GateLayout::None ? kSliceRows : kBoxRows);
  static_assert(kStagedTokens * kFp8GroupLanes == 32 * kConsumerWarps);
  const u32 thread = threadIdx.x - 32 * kProducerWarps, token = thread / kFp8GroupLanes;
  const float static_scale = slot.output_scale;
  sync_warps(1, kConsumerWarps);
#pragma unroll 1
  for (int group = 0; group < width; group += kFp8Group) {
    const int column = group + thread % kFp8GroupLanes * kRunWidth;
    const Fp8Run run(output,
                     load_shared_run<Element::BF16>(staged + token * kStagedRowBytes + 2 * column),
                     static_scale);
    if (int(token) < rows) run.store(output, first_row + token, first_column + column);
    __syncwarp();
  }
  sync_warps(1, kConsumerWarps);
}

template <class D>
MOEKERN_DEVICE void store_activated(const LayerCall& call, const Slot& slot, const Results<D>& r,
                                    u32 staged) {
  const Rows& output = call.fc2.input;
  const bool gated = call.activation.gated();
  const bool plain_swiglu =
      call.activation.type == ActivationType::Swiglu && call.activation.two_ranges();
  const int width = gated ? kBoxRows : kSliceRows, column = gated ? r.column / 2 : r.column;
  const int rows = column < call.inner() ? r.rows : 0;
  u8* to = row_address(output.data + 2 * column, r.first_row, output.stride);
  const u32 own = staged + lane_index() % 4 * 2 * kStagedRowBytes + 2 * (column & (width - 1));
#pragma unroll
  for (int first = 0; first < r.kTokens; first += 4) {
    if (r.ends_before(first)) break;
    Patch patch;
#pragma unroll
    for (int i = 0; i < 16; ++i) patch.value[i / 4][i % 4] = r(i / 4, first + i % 4);
    const int token = token_of(first), next = token + 16;
    if constexpr (D::kFp8) {
      store_patch(slot, plain_swiglu, patch, own + token % kStagedTokens * kStagedRowBytes, 0,
                  rows);
      __syncwarp();
      if (next % kStagedTokens == 0 || next >= r.tile_rows)
        round_staged(slot, staged, token / kStagedTokens * kStagedTokens, column & -width);
      __syncwarp();
    } else {
      store_patch(slot, plain_swiglu, patch, to, output.stride, rows - token);
      to += 16 * output.stride;
    }
  }
}

// The row of the weights that a quad's row `i` is.
MOEKERN_DEVICE int weight_row(const LayerCall& call, int fc, int slice, int quad, int i) {
  const int row = row_in_slice(is_paired(call, fc), quad, i / 2) + i % 2;
  return box_row(call, fc, slice, row / kBoxRows) + row % kBoxRows;
}

MOEKERN_DEVICE void prefetch_bias(const LayerCall& call, const Job& job, int slice) {
  const Projection& p = call.projection(job.fc);
  if (!p.bias) return;
  const int row = weight_row(call, job.fc, slice, own_quad(lane_index() / 4), lane_index() % 4);
  prefetch(p.bias.at(job.expert, min(row, p.weights.rows - 1)));
}

template <class D>
MOEKERN_DEVICE void store_results(const LayerCall& call, const Slot& slot, const Job& job,
                                  int slice, const Sums<D>& sums, u32 staged) {
  const int first_token = lane_index() % 4 * 2;
  Results<D> r{sums,
               {},
               job.rows,
               job.first_row + first_token,
               job.rows - first_token,
               slice * kSliceRows + pair_row(false, 0, lane_index() / 4)};
  finish_rows<D>(r.finish, call, job.fc, job.expert, job.scales, [&](int i) {
    return weight_row(call, job.fc, slice, own_quad(lane_index() / 4), i);
  });
  constexpr bool kFp16 = D::kOperand == Element::F16;
  if (!kFp16 && job.fc == kFc2 && call.fc2.output.type == Element::BF16) {
    store_bf16(r, call.fc2.output);
  } else if (!kFp16 && job.fc == kFc1 && call.fused_activation) {
    store_activated(call, slot, r, staged);
  } else {
    store_float32(call, job.fc, r);
  }
}

}  // namespace moekern::cuda::MOEKERN_ARCH
