// The tiled kernel's consumers for FP8 weights with many tokens. Here the tokens are the MMA's
// register operand, so a thread has two of them and not a quarter of all. It then needs two scales
// for each 128 columns, and a warp holds the whole group that it has to round.

#define MOEKERN_NO_HOISTING
#include "cuda/tiled_consumer.cuh"

namespace moekern::cuda::hopper {
namespace {

struct D : Decoder<kFp8Decoder> {
  static constexpr int kWidest = kWideFp8Limit, kTileStep = kWideFp8Step;
};
struct Narrow : Decoder<kFp8Decoder> {
  static constexpr int kWidest = kWideFp8Step;
};

// Lane (g, t) has tokens g + 8h of its warp's 16, and the quads of rows 8j + 2t + c.
constexpr int kPairSums = 64, kOctets = 8;
using Totals = float[2][kPairSums];  // for each pair of a quad

MOEKERN_DEVICE constexpr int sum_index(int j, int c, int row, int h) {
  return 32 * row + 4 * j + 2 * h + c;
}
MOEKERN_DEVICE int own_token(int h) { return 16 * consumer_warp() + lane_index() / 4 + 8 * h; }

// A warpgroup waits for its MMAs before it adds their sums, so all else hides behind the one or the
// other. Here it gains nothing if the warpgroups take turns.
template <bool kPaired>
MOEKERN_DEVICE void multiply_wide(Totals& totals, const Matrix& m, Ring& ring, int stages) {
  const u32 constant = warp_uniform(Fp8Weights<D>::constant(m, 0));
  const u32 box_bytes = kBoxPanels * cell_bytes(m.scales);
  const u32 own_row =
      Stage<D>::kCodeBytes + swizzled(16 * consumer_warp() + lane_index() % 16, lane_index() / 16);
  const u32 own_scale = 4 * own_token(0);
  u32 tokens[kFp8Steps][4], tokens_at[1], weights_at;
  float sums[kPairSums], scales[2][2];  // by box and token
  const auto await_stage = [&] {
    barrier_wait_watched(ring.full(), ring.parity);
    *tokens_at = ring.codes() + own_row, pin(tokens_at);
    weights_at = offset_over_16(ring.codes());
  };
  const auto load_tokens = [&] {
    for (int step = 0; step < kFp8Steps; ++step)
      load_matrices(tokens[step], *tokens_at ^ step * kFp8StepColumns);
  };
  const auto load_scales = [&] {
    float token_scales[2];
    for (int h = 0; h < 2; ++h)
      token_scales[h] = __uint_as_float(load_shared_32(ring.token_scales() + own_scale + 32 * h));
    for (int box = 0; box < 2; ++box) {
      Fp8Weights<D> weights;
      weights.fetch(0, ring.scales() + box * box_bytes, constant);
      for (int h = 0; h < 2; ++h) scales[box][h] = weights.times_scale(token_scales[h]);
    }
    pin<4>(*scales);
  };
  const auto start = [&](int pair) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step) {
      const int offset = 2 * pair * kRowRangeBytes + step * kFp8StepColumns;
      start_fp8_step<kBoxRows>(sums, tokens[step],
                               wgmma_descriptor(weights_at + offset / 16, kAtomBytes), step);
    }
    wgmma_commit();
    keep_order();
  };
  const auto await_sums = [&] { keep_order(), wgmma_wait<0>(), pin<kPairSums>(sums); };
  // Gate and up are a box each. Of adjacent rows, the first 32 quads are in the first box.
  const auto add = [&](int pair) {
#pragma unroll
    for (int i = 0; i < kPairSums; ++i) {
      const float scale = scales[kPaired ? pair : i / 16 % 2][i / 2 % 2];
      totals[pair][i] = fmaf(sums[i], scale, totals[pair][i]);
    }
    pin<kPairSums>(totals[pair]);
    keep_order();  // or ptxas starts the next sums first, and spills
  };
  await_stage(), load_tokens();
#pragma unroll 1
  do {
    start(0), load_scales(), await_sums(), add(0);
    start(1);
    const Ring done = ring;
    ring.advance();
    if (--stages > 0) await_stage();
    await_sums();
    load_tokens();  // at the end, those of the last stage again
    release_stage<D, true>(done);
    add(1);
  } while (stages > 0);
}

// A thread has too many rows to fetch what finishes them, so its warpgroup shares a table.
MOEKERN_DEVICE void finish(Totals& totals, const LayerCall& call, const Job& job, int slice,
                           u32 tables, int group) {
  const Projection& p = call.projection(job.fc);
  if (!p.bias && !p.weights.global_scale && !D::scales_last(p.weights)) return;
  struct Pair {
    Finish rows[2];
  } own;
  static_assert(2 * kSliceRows * sizeof(Finish) <= kStagedTokens * kStagedRowBytes);
  // Lane 4j + t fills the entries of quads 8j + 2t + c.
  const auto entry = [&](int c, int pair, int lane) {
    return tables + (128 * group + 64 * c + 32 * pair + lane) * sizeof(Pair);
  };
  const int own_c = consumer_warp() / 2 % 2, own_pair = consumer_warp() % 2;
  finish_rows<D>(own.rows, call, job.fc, job.expert, job.scales, [&](int r) {
    return weight_row(call, job.fc, slice, 2 * lane_index() + own_c, 2 * own_pair + r);
  });
  const int barrier = Turns::kFirstBarrier + 2 + group;
  sync_warps(barrier, 4);  // the last slice's table may still be in use
  store_shared(entry(own_c, own_pair, lane_index()), bit_cast<uint4>(own));
  sync_warps(barrier, 4);
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const int j = i / 4, c = i / 2 % 2, pair = i % 2;
    const auto both = bit_cast<Pair>(load_shared_128(entry(c, pair, 4 * j + lane_index() % 4)));
    for (int r = 0; r < 2; ++r) {
      for (int h = 0; h < 2; ++h) {
        float& total = totals[pair][sum_index(j, c, r, h)];
        total = both.rows[r](total);
      }
    }
  }
}

MOEKERN_DEVICE u32 both_rows(const float* sums, int j, int c, int h) {
  return Bf16Pairs::pack(sums[sum_index(j, c, 0, h)], sums[sum_index(j, c, 1, h)]);
}

MOEKERN_DEVICE void store_outputs(const Rows& output, const Job& job, int slice,
                                  const Totals& totals) {
  const u32 byte = 2 * slice * kSliceRows + lane_index() % 4 * 16;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    u8* const to = row_address(output.data + byte, job.first_row + own_token(h), output.stride);
    const int bytes = own_token(h) < job.rows ? output.stride - byte : 0;
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      u32 pairs[4];
      for (int i = 0; i < 4; ++i) pairs[i] = both_rows(totals[i % 2], j, i / 2, h);
      pin(pairs);  // keeps the arithmetic out of the branch
      if (64 * j < bytes)
        *reinterpret_cast<uint4*>(to + 64 * j) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

// Among four lanes, word i of lane t becomes word t of lane i.
MOEKERN_DEVICE uint4 transposed(uint4 v) {
  const auto swap = [](u32& low, u32& high, int distance) {
    const bool upper = lane_index() & distance;
    const u32 theirs = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? theirs : low, high = upper ? high : theirs;
  };
  swap(v.x, v.y, 1), swap(v.z, v.w, 1), swap(v.x, v.z, 2), swap(v.y, v.w, 2);
  return v;
}

template <ActivationType kType>
MOEKERN_DEVICE void activate_all(Totals& totals, const ActivationValues& values) {
#pragma unroll
  for (int i = 0; i < kPairSums; ++i)
    totals[0][i] = activate<kType>(totals[0][i], totals[1][i], values);
}

MOEKERN_DEVICE void store_intermediate(const Slot& slot, const Job& job, int slice,
                                       Totals& totals) {
  auto& [gate, up] = totals;
  if (warp_uniform(slot.gate_layout == GateLayout::Interleaved ? 1 : 0)) {
#pragma unroll
    for (int i = 0; i < kPairSums / 2; ++i) {
      const float second_gate = up[i];
      up[i] = gate[kPairSums / 2 + i], gate[kPairSums / 2 + i] = second_gate;
    }
  }
  const int type = warp_uniform(int(slot.activation_type));
  const ActivationValues values = slot.activation;
#define X(name, number, gated, ...) \
  if (gated && type == number) activate_all<ActivationType::name>(totals, values);
  MOEKERN_ACTIVATIONS(X)
#undef X
  const Fp8Rows output = slot.output;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    Run runs[2];
#pragma unroll
    for (int j = 0; j < kOctets; j += 2) {
      unpack_values<Element::BF16>({both_rows(gate, j, 0, h), both_rows(gate, j, 1, h),
                                    both_rows(gate, j + 1, 0, h), both_rows(gate, j + 1, 1, h)},
                                   runs[j / 4].halves[j / 2 % 2]);
    }
    const float peaks[] = {runs[0].peak(), runs[1].peak()}, peak = team_peak(peak_of(peaks, 2), 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Fp8Run run(output, runs[i], slot.output_scale, peak);
      run.codes = transposed(run.codes);
      const int column = slice * kBoxRows + (4 * i + lane_index() % 4) * kRunWidth;
      if (own_token(h) < job.rows) run.store(output, job.first_row + own_token(h), column);
      __syncwarp();
    }
  }
}

struct TokensInRegisters {
  MOEKERN_DEVICE static void run(const LayerCall& call, const Slot& slot, const Job& job, int slice,
                                 Ring& ring, Turns turns, int stages) {
    if (job.rows <= kWideFp8Step) {
      sync_warps(1, kConsumerWarps);  // its epilogue writes where the tables were
      return WeightsInRegisters<Narrow>::run(call, slot, job, slice, ring, turns, stages);
    }
    Totals totals = {};
    const Matrix& m = call.projection(job.fc).weights;
    if (is_paired(call, job.fc)) {
      multiply_wide<true>(totals, m, ring, stages);
    } else {
      multiply_wide<false>(totals, m, ring, stages);
    }
    finish(totals, call, job, slice, ring.base + ring.shape.tables_at, turns.own);
    if (job.fc == kFc1) {
      store_intermediate(slot, job, slice, totals);
    } else {
      store_outputs(call.fc2.output, job, slice, totals);
    }
  }
};

}  // namespace

const void* wide_fp8_kernel() {
  return reinterpret_cast<const void*>(kernel<D, TokensInRegisters>);
}

}  // namespace moekern::cuda::hopper
