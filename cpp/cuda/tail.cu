// The fused tail. A block holds a token's row in its registers, 16 values in each thread.
#include "cuda/encode.cuh"
#include "cuda/exchange.cuh"
#include "cuda/passes.h"

namespace moekern::cuda {
namespace {

MOEKERN_DEVICE int own_column() { return kRunWidth * threadIdx.x; }

// Rows of any type and stride.
struct AnyRows {
  using Part = Run;
  static constexpr int kTermsAtOnce = 1;

  MOEKERN_DEVICE static Part load(const View& row, int count) {
    return read_run(row.type, row.data, row.stride[0], count);
  }
  MOEKERN_DEVICE static Run values(const Part& part) { return part; }
  MOEKERN_DEVICE static void store(const View& row, const Run& run, int count) {
    write_run(row, run, count);
  }
};

// Aligned rows of one 16-bit type, whose length is a multiple of two runs.
template <Element kType>
struct DenseRows {
  struct Part {
    uint4 words[2];
  };
  static constexpr int kTermsAtOnce = 4;

  MOEKERN_DEVICE static Part load(const View& row, int count) {
    Part part{};
    if (count > 0) part = *reinterpret_cast<const Part*>(row.data);
    return part;
  }
  MOEKERN_DEVICE static Run values(const Part& part) {
    Run run;
    for (int i = 0; i < 2; ++i) unpack_values<kType>(part.words[i], run.halves[i]);
    return run;
  }
  // Neighbours swap halves, so that each instruction writes whole sectors.
  MOEKERN_DEVICE static void store(const View& row, Run run, int count) {
    const bool odd = threadIdx.x % 2;
    u32 first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 low = Pairs<kType>::pack(run[2 * i], run[2 * i + 1]);
      const u32 high = Pairs<kType>::pack(run[kWidth + 2 * i], run[kWidth + 2 * i + 1]);
      const u32 theirs = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      first[i] = odd ? theirs : low, second[i] = odd ? high : theirs;
    }
    if (count <= 0) return;
    uint4* const to = reinterpret_cast<uint4*>(row.data) - odd;
    to[0] = {first[0], first[1], first[2], first[3]};
    to[2] = {second[0], second[1], second[2], second[3]};
  }
};

// This thread's part of a token's row.
MOEKERN_DEVICE View part_of(const View& rows, int token) {
  return {rows.at(token, own_column()), {rows.stride[1]}, rows.type};
}

MOEKERN_DEVICE void prefetch_inputs(const TailCall& call, int token) {
  if (own_column() >= call.columns) return;
#pragma unroll 1
  for (int term = 0; term < min(call.terms, 16); ++term)
    prefetch_to_l2(call.x.at(token, term, own_column()));
  if (call.shared) prefetch_to_l2(part_of(call.shared, token).data);
  if (call.residual) prefetch_to_l2(part_of(call.residual, token).data);
}

MOEKERN_DEVICE Run filled_with(float value) {
  Run run;
  for (int i = 0; i < kRunWidth; ++i) run[i] = value;
  return run;
}

MOEKERN_DEVICE void add(Run& sum, Run term, float weight = 1) {
  for (int i = 0; i < kRunWidth; ++i) sum[i] = fmaf(weight, term[i], sum[i]);
}

MOEKERN_DEVICE void round_to(Element type, Run& run) {
  with_element<Element::BF16, Element::F16>(type, [&](auto tag) {
    using P = Pairs<decltype(tag)::kValue>;
    for (int i = 0; i < kRunWidth; i += 2) {
      const float2 pair = P::unpack(P::pack(run[i], run[i + 1]));
      run[i] = pair.x, run[i + 1] = pair.y;
    }
  });
}

MOEKERN_DEVICE float block_sum(float value) {
  __shared__ float warp_sums[32];
  const auto warp_sum = [](float sum) {
    for (int distance = 16; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };
  value = warp_sum(value);
  __syncthreads();  // the last token's may still be in use
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_index() < blockDim.x / 32 ? warp_sums[lane_index()] : 0);
}

// This rank's share of the total.
template <class Rows>
MOEKERN_DEVICE Run own_sum(const TailCall& call, int token) {
  constexpr int kAtOnce = Rows::kTermsAtOnce;
  const int count = call.columns - own_column();
  const View& x = call.x;
  Run sum = filled_with(-0.f);
#pragma unroll 1
  for (int first = 0; first < call.terms; first += kAtOnce) {
    typename Rows::Part parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      parts[i] = Rows::load({x.at(token, first + i, own_column()), {x.stride[2]}, x.type},
                            first + i < call.terms ? count : 0);
    }
    // A lane for each term, so that all of these loads are on their way at once.
    const int term = first + lane_index() % kAtOnce;
    const float weight = term < call.terms ? call.weights.load_or(1, token, term) : 0;
    const u32 present = __ballot_sync(kAllLanes, term < call.terms && call.has_term(token, term));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (present >> i & 1) add(sum, Rows::values(parts[i]), __shfl_sync(kAllLanes, weight, i));
    }
  }
  if (call.shared) add(sum, Rows::values(Rows::load(part_of(call.shared, token), count)));
  round_to(call.type, sum);
  return sum;
}

template <class Rows>
MOEKERN_DEVICE void finish(const TailCall& call, int token, Run run) {
  const int count = call.columns - own_column();
  const auto store = [&](const View& out) {
    if (out) Rows::store(part_of(out, token), run, count);
  };
  const auto clear_beyond = [&] {
    if (count >= kRunWidth) return;
    for (int i = 0; i < kRunWidth; ++i) run[i] = i < count ? run[i] : 0;
  };
  if (call.gamma && count > 0) prefetch(part_of(call.gamma, 0).data);
  store(call.total_out);
  if (call.residual) {
    add(run, Rows::values(Rows::load(part_of(call.residual, token), count)));
    round_to(call.type, run);
    store(call.residual_out);
  }
  clear_beyond();
  if (call.gamma) {
    const auto rescale = [&](float scale) {
      float squares = 0;
      for (int i = 0; i < kRunWidth; ++i) run[i] *= scale, squares = fmaf(run[i], run[i], squares);
      return block_sum(squares);
    };
    const float factor = call.inverse_rms(rescale(1), rescale);
    Run gamma = AnyRows::load(part_of(call.gamma, 0), count);
    for (int i = 0; i < kRunWidth; ++i) run[i] = run[i] * factor * (gamma[i] + call.gamma_offset);
    store(call.norm_out);
  }
  if (!call.encodes()) return;
  round_to(call.type, run);
  clear_beyond();
  with_float_format(call.encode.format, [&](auto format) {
    encode_row<decltype(format)::value>(call.encode, 0, token,
                                        [&](auto use) { use(run, own_column()); });
  });
}

MOEKERN_DEVICE void pad_scales(const TailCall& call) {
  call.pad_scales(i64(blockIdx.x) * blockDim.x + threadIdx.x, i64(gridDim.x) * blockDim.x);
}

constexpr int kMostThreads = kMaxTailColumns / kRunWidth;

// The steps wait for each other, so memory stays busy only if each block fetches for a later one.
template <class Rows>
__global__ __launch_bounds__(kMostThreads,
                             1) void one_rank_kernel(const __grid_constant__ TailCall call,
                                                     int tokens_ahead) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int token = blockIdx.x;
  if (token < tokens_ahead) prefetch_inputs(call, token);
  if (token < call.tokens - tokens_ahead) prefetch_inputs(call, token + tokens_ahead);
  finish<Rows>(call, token, own_sum<Rows>(call, token));
  pad_scales(call);
}

// In one shot, every rank sends a token's row to all, and all add them. In two, the ranks take a
// token each, add its rows and send the sum to all, which moves 2 / ranks of the bytes. Either way
// rows are added in the order of the ranks, so all get the same bits.
template <class Rows>
__global__ __launch_bounds__(kMostThreads,
                             1) void peers_kernel(const __grid_constant__ TailCall call,
                                                  bool two_shots) {
  wait_for_previous_kernel();
  Exchange exchange(call);
  const int ranks = call.peers.ranks, together = two_shots ? ranks : 1;
  // Even with no tokens, the ranks compare their shapes.
  for (int first = blockIdx.x * together; first < max(call.tokens, 1);
       first += gridDim.x * together) {
    const int tokens = min(call.tokens - first, together);
#pragma unroll 1
    for (int i = 0; i < tokens; ++i) {
      prefetch_inputs(call, first + i);
      const Run own = own_sum<Rows>(call, first + i);
#pragma unroll 1
      for (int rank = i; rank < (two_shots ? i + 1 : ranks); ++rank) exchange.send(rank, own);
    }
    bool met = exchange.complete();
    Run total = filled_with(-0.f);
#pragma unroll 1
    for (int rank = 0; rank < ranks; ++rank) add(total, exchange.received(rank));
    round_to(call.type, total);
    if (two_shots) {
#pragma unroll 1
      for (int rank = 0; rank < ranks; ++rank) exchange.send(rank, total);
      met &= exchange.complete();
    }
#pragma unroll 1
    for (int i = 0; i < tokens; ++i) {
      if (two_shots) total = exchange.received(i);
      if (!met) total = filled_with(NAN);
      finish<Rows>(call, first + i, total);
    }
  }
  pad_scales(call);
}

bool has_dense_rows(const TailCall& call) {
  const auto is_dense = [&](const View& rows, int column_axis) {
    i64 offsets = reinterpret_cast<i64>(rows.data);
    for (int axis = 0; axis < column_axis; ++axis) offsets |= rows.stride[axis];
    return !rows || (rows.type == call.type && rows.stride[column_axis] == 2 && offsets % 16 == 0);
  };
  bool dense = call.type != Element::F32 && call.columns % (2 * kRunWidth) == 0;
  for (const View& rows :
       {call.shared, call.residual, call.total_out, call.residual_out, call.norm_out})
    dense &= is_dense(rows, 1);
  return dense && is_dense(call.x, 2);
}

template <class Rows>
void launch_one_rank(const Launcher& launch, const TailCall& call, int threads) {
  constexpr i64 kBytesAhead = 2 << 20;  // any further, and results push some out of L2
  const i64 token_bytes = i64(call.columns) * bytes_of(call.x.type) * (call.terms + 1);
  launch(one_rank_kernel<Rows>, {call.tokens, threads}, call,
         int(kBytesAhead / greater(token_bytes, i64(1))) + 1);
}

template <class Rows>
void launch_tail(const Launcher& launch, const TailCall& call) {
  constexpr i64 kMostOneShotBytes = 1 << 20;
  const int threads = round_up(ceil_div(call.columns, kRunWidth), 32), ranks = call.peers.ranks;
  if (ranks == 1) return launch_one_rank<Rows>(launch, call, threads);
  const bool two_shots =
      ranks > 2 &&
      i64(call.tokens) * call.columns * bytes_of(call.type) * ranks > kMostOneShotBytes;
  const int rounds = greater(ceil_div(call.tokens, two_shots ? ranks : 1), 1);
  launch(peers_kernel<Rows>, {lesser(rounds, call.peers.blocks), threads}, call, two_shots);
}

}  // namespace

void run_job(const Launcher& launch, const TailCall& call) {
  if (!has_dense_rows(call)) return launch_tail<AnyRows>(launch, call);
  if (call.type == Element::BF16) return launch_tail<DenseRows<Element::BF16>>(launch, call);
  launch_tail<DenseRows<Element::F16>>(launch, call);
}

}  // namespace moekern::cuda
