// The tiled kernel's usual consumers, which decode weights into the MMA's register operand.
#pragma once

#include "cuda/fp8.cuh"
#include "cuda/tiled_kernel.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

// One thread's view of the weights in a stage.
template <class D>
class StageWeights {
 public:
  MOEKERN_DEVICE StageWeights(const LayerCall& call, const Job& job, int slice, const Ring& ring)
      : m_(call.projection(job.fc).weights),
        gain_(D::gain(job.scales.bound)),
        table_(m_, ring.base + ring.shape.tables_at + consumer_warp() * ring.shape.table_bytes,
               gain_) {
    const bool paired = is_paired(call, job.fc);
    const auto cell = [&](const View& view, int row) {
      int panel = row / kPanelRows;
      if (D::kBits == 8 && m_.panel_shift) {
        const int box = row / kBoxRows, skipped = box_row(call, job.fc, slice, box) % kBlockRows;
        panel = box * kBoxPanels + (skipped + row % kBoxRows) / kBlockRows;
      }
      return panel * stage_cells<D>(m_, view) + row % kPanelRows * (cell_bytes(view) / kPanelRows);
    };
    for (int pair = 0; pair < 2; ++pair) {
      const int row = pair_row(paired, pair, lane_index() / 4);
      codes_[pair] = Codes::lane_offset(row) +
                     (D::kPacked ? row / kPanelRows * Stage<D>::kPanelBytes
                                 : 2 * pair * kRowRangeBytes + consumer_warp() * kAtomBytes);
      // A block's scales are all equal, and its first is aligned for any type.
      stored_[pair] = D::kScaling == Scaling::Sums
                          ? cell(m_.scales, row / kPanelRows * kPanelRows)
                          : (row / kPanelRows * kPanelRows * (Stage<D>::kColumns / D::kStep) +
                             row % kPanelRows) *
                                D::kDirectBytes;
    }
    if constexpr (D::kFp8) constant_ = warp_uniform(Fp8Weights<D>::constant(m_, gain_));
    const int filled = pair_row(paired, lane_index() / 8 % 2, lane_index() % 8);
    scales_ = cell(m_.scales, filled), zeros_ = cell(m_.zeros, filled);
  }

  MOEKERN_DEVICE void fetch(const Ring& ring) {
    for (int pair = 0; pair < 2; ++pair) fragments_[pair].fetch(ring.codes() + codes_[pair]);
    table_.fill(ring.scales() + scales_, ring.zeros() + zeros_);
  }

  MOEKERN_DEVICE void fetch(const Ring& ring, int pair, Fp8Weights<D>& weights) const {
    weights.fetch(ring.codes() + codes_[pair], ring.scales() + stored_[pair], constant_);
  }

  MOEKERN_DEVICE void decode(const Ring& ring, u32 (&a)[2][4], int plane) {
    const int column = plane * kPlaneColumns;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      if (column % D::kStep == 0) {
        current_[pair] =
            table_.at(8 * pair + lane_index() / 4, column, ring.scales() + stored_[pair]);
      }
      fragments_[pair].decode(a[pair], plane, current_[pair]);
    }
  }

 private:
  using Codes = Fragments<D, Stage<D>::kColumns, kRowRangeBytes>;

  const Matrix& m_;
  int gain_;
  ScaleTable<D, kPanelRows, Stage<D>::kColumns> table_;
  u32 codes_[2], stored_[2], scales_, zeros_, constant_;
  Codes fragments_[2];
  typename D::Scales current_[2];
};

template <class D>
MOEKERN_DEVICE u32 tokens_over_16(const Ring& ring) {
  return offset_over_16(ring.codes() + Stage<D>::kCodeBytes);
}

template <class D, int N>
MOEKERN_DEVICE void multiply_stage_fp8(Sums<D>& sums, const StageWeights<D>& stage,
                                       const Ring& ring, Turns turns) {
  // As many of a group's sums at a time as the registers hold.
  constexpr int kPairs = N <= 64 ? 2 : 1, kTokens = N <= 128 ? N : N / 2;
  // Nibbles are decoded while the step before them runs.
  constexpr bool kStepwise = D::kPacked && N > 64;
  const u32 tokens = tokens_over_16<D>(ring);
  Fp8Weights<D> weights[2];
  u32 a[2][kFp8Steps][4];
  const auto decode = [&](int pair, int step) {
    weights[pair].decode(a[pair][step], step), pin(a[pair][step]);
  };
  const auto prepare = [&](int pair) {
    stage.fetch(ring, pair, weights[pair]);
#pragma unroll
    for (int step = 0; !kStepwise && step < kFp8Steps; ++step) decode(pair, step);
  };
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) prepare(pair);
#pragma unroll
  for (int first = 0; first < 2; first += kPairs) {
#pragma unroll
    for (int token = 0; token < N; token += kTokens) {
      float group_sums[kPairs][kTokens / 2];
#pragma unroll
      for (int step = 0; step < kFp8Steps; ++step) {
        const bool decodes = kStepwise && token == 0;
        if (decodes) decode(first, step);
        if (N > 32 && step == 0) turns.take();
        if (decodes || step == 0) wgmma_fence();
        const int offset = token * Stage<D>::kTokenBytes + step * kFp8StepColumns;
        for (int i = 0; i < kPairs; ++i) {
          start_fp8_step<kTokens>(group_sums[i], a[first + i][step],
                                  wgmma_descriptor(tokens + offset / 16, Stage<D>::kGroupBytes),
                                  step);
        }
        if (decodes && step + 1 < kFp8Steps) keep_order();
      }
      wgmma_commit();
      if (N > 32) turns.pass();
      wgmma_wait<0>();
      const bool more = first + kPairs < 2 && token + kTokens == N;
      if (more && !D::kPacked) prepare(1);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        add_fp8_group<kTokens>(sums[first + i] + token / 2, group_sums[i], weights[first + i],
                               ring.token_scales() + 4 * token);
      }
      if (more && D::kPacked) prepare(1);  // no sooner, for want of registers
    }
  }
  __syncwarp();
}

template <class D, int N>
MOEKERN_DEVICE void multiply_stage_wgmma(Sums<D>& sums, StageWeights<D>& weights, const Ring& ring,
                                         Turns turns) {
  // One batch of planes runs while the next is decoded. Narrow tiles need longer batches to cover
  // the latency, and have the registers for them.
  constexpr int kPlanes = Stage<D>::kColumns / kPlaneColumns, kBatch = N <= 64    ? 4
                                                                       : N <= 128 ? 2
                                                                                  : 1;
  const u32 tokens = tokens_over_16<D>(ring);
#pragma unroll
  for (int first = 0; first < kPlanes; first += kBatch) {
    u32 a[kBatch][2][4];
    if (first > 0) wgmma_wait<1>();  // frees the registers of the batch before last
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      weights.decode(ring, a[i], first + i);
      pin(a[i][0]), pin(a[i][1]);
    }
    if (N > 64 && first == 0) turns.take();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int plane = first + i / 2, offset = plane / 4 * kAtomBytes + plane % 4 * 32;
      Wgmma<N>::template run<D::kOperand>(
          sums[i % 2], a[i / 2][i % 2],
          wgmma_descriptor(tokens + offset / 16, Stage<D>::kGroupBytes));
    }
    wgmma_commit();
    if (N > 64 && first + kBatch == kPlanes / 2) turns.pass();
  }
  // With a wgmma in flight across the back edge, ptxas runs out of registers and serialises them
  // all. The other warpgroup covers the gap.
  wgmma_wait<0>();
}

template <class D, int N>
MOEKERN_DEVICE void multiply_stage_mma(Sums<D>& sums, StageWeights<D>& weights, const Ring& ring) {
  const int lane = lane_index();
  const u32 tokens = ring.codes() + Stage<D>::kCodeBytes + lane / 16 * Stage<D>::kGroupBytes +
                     swizzled(lane % 8, lane / 8 % 2);
#pragma unroll
  for (int plane = 0; plane < Stage<D>::kColumns / kPlaneColumns; ++plane) {
    u32 a[2][4], b[4];
    weights.decode(ring, a, plane);
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      if (j % 2 == 0)
        load_matrices(
            b, (tokens ^ plane % 4 * 32) + plane / 4 * kAtomBytes + j * Stage<D>::kGroupBytes);
      for (int pair = 0; pair < 2; ++pair)
        D::P::mma(sums[pair] + 4 * j, a[pair], b[j % 2 * 2], b[j % 2 * 2 + 1]);
    }
  }
  __syncwarp();
}

// Runs the K loop at the least width, from N up, that holds the tile.
template <class D, int N>
MOEKERN_DEVICE void multiply(Sums<D>& sums, StageWeights<D>& weights, Ring& ring, Turns turns,
                             int rows, int stages) {
  if constexpr (N < Stage<D>::kMaxTokens) {
    if (rows > N)
      return multiply<D, width_for(kHopper, D::kWidest, N + 1)>(sums, weights, ring, turns, rows,
                                                                stages);
  }
  // A wgmma costs as much for 8 tokens as for 32, and mma.sync gives the same bits.
  constexpr bool kWgmma = D::kFp8 || (kHopper && N > 16);
#pragma unroll 1
  do {
    barrier_wait_watched(ring.full(), ring.parity);
    if constexpr (kWgmma) fence_async_proxy();  // cp.async wrote what wgmma reads
    if constexpr (D::kFp8) {
      multiply_stage_fp8<D, N>(sums, weights, ring, turns);
    } else {
      weights.fetch(ring);
      if constexpr (kWgmma) multiply_stage_wgmma<D, N>(sums, weights, ring, turns);
      if constexpr (!kWgmma) multiply_stage_mma<D, N>(sums, weights, ring);
    }
    release_stage<D, !kWgmma || D::kFp8>(ring);
    ring.advance();
  } while (--stages > 0);
  pin<N / 2>(sums[0]), pin<N / 2>(sums[1]);
}

template <class D>
struct WeightsInRegisters {
  MOEKERN_DEVICE static void run(const LayerCall& call, const Slot& slot, const Job& job, int slice,
                                 Ring& ring, Turns turns, int stages) {
    StageWeights<D> weights(call, job, slice, ring);
    Sums<D> sums = {};  // all of it: an undefined tail would stay live across the loop and spill
    multiply<D, width_for(kHopper, D::kWidest, 1)>(sums, weights, ring, turns, job.rows, stages);
    store_results<D>(call, slot, job, slice, sums, ring.base + ring.shape.tables_at);
  }
};

}  // namespace moekern::cuda::MOEKERN_ARCH
