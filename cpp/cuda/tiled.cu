// The persistent GEMM for batches: producer warps and two consumer warpgroups around a ring of
// stages. K is never split, so a token's bits do not depend on the tile that it lands in.
#include <utility>

#include "cuda/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tiled_producer.cuh"

namespace moekern::cuda::MOEKERN_ARCH {
namespace {

// A thread has two pairs of rows. Element 4j + 2r + c of a pair's sums is its row r, and the
// thread's token 8j + c.
template <class D>
using Sums = float[2][Stage<D>::kMaxTokens / 2];

// The first row of a pair, within the slice. Gate and up meet in one thread; otherwise a thread
// takes four adjacent rows, so that it can store 8 bytes at a time.
MOEKERN_DEVICE int pair_row(bool paired, int pair, int g) {
  const int warp = threadIdx.x / 32 - kProducerWarps;
  return paired ? kBoxRows * pair + 16 * warp + 2 * g : 32 * warp + 4 * g + 2 * pair;
}

// One thread's view of the weights in a stage.
template <class D>
class StageWeights {
 public:
  MOEKERN_DEVICE StageWeights(const Matrix& m, const Ring& ring, bool paired, int gain)
      : table_(m, ring.base + ring.shape.tables_at + warp() * ring.shape.table_bytes, gain) {
    const auto cell = [&](const View& view, int row) {
      return row / kPanelRows * stage_cells<D>(m, view) +
             row % kPanelRows * (cell_bytes(view) / kPanelRows);
    };
    for (int pair = 0; pair < 2; ++pair) {
      const int row = pair_row(paired, pair, lane_index() / 4);
      codes_[pair] =
          Codes::lane_offset(row) + (D::kPacked ? row / kPanelRows * Stage<D>::kPanelBytes
                                                : 2 * pair * kRowRangeBytes + warp() * kAtomBytes);
      stored_[pair] =
          (row / kPanelRows * kPanelRows * (Stage<D>::kColumns / D::kStep) + row % kPanelRows) *
          D::kDirectBytes;
    }
    const int filled = pair_row(paired, lane_index() / 8 % 2, lane_index() % 8);
    scales_ = cell(m.scales, filled), zeros_ = cell(m.zeros, filled);
  }

  MOEKERN_DEVICE void fetch(const Ring& ring) {
    for (int pair = 0; pair < 2; ++pair) fragments_[pair].fetch(ring.codes() + codes_[pair]);
    table_.fill(ring.scales() + scales_, ring.zeros() + zeros_);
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

  MOEKERN_DEVICE static int warp() { return threadIdx.x / 32 - kProducerWarps; }

  ScaleTable<D, kPanelRows, Stage<D>::kColumns> table_;
  u32 codes_[2], stored_[2], scales_, zeros_;
  Codes fragments_[2];
  typename D::Scales current_[2];
};

template <class D, int N>
MOEKERN_DEVICE void multiply_stage_wgmma(Sums<D>& sums, StageWeights<D>& weights,
                                         const Ring& ring) {
  // One batch of planes runs while the next is decoded. Narrow tiles need longer batches to cover
  // the latency, and have the registers for them.
  constexpr int kPlanes = Stage<D>::kColumns / kPlaneColumns, kBatch = N <= 64    ? 4
                                                                       : N <= 128 ? 2
                                                                                  : 1;
  const u32 tokens = warp_uniform((ring.codes() + Stage<D>::kCodeBytes) / 16);
#pragma unroll
  for (int first = 0; first < kPlanes; first += kBatch) {
    u32 a[kBatch][2][4];
    if (first > 0) wgmma_wait<1>();  // frees the registers of the batch before last
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      weights.decode(ring, a[i], first + i);
#pragma unroll
      for (int r = 0; r < 8; ++r)
        asm volatile("" : "+r"(a[i][r / 4][r % 4]));  // must not sink below the fence
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int plane = first + i / 2, offset = plane / 4 * kAtomBytes + plane % 4 * 32;
      Wgmma<N>::template run<D::kOperand>(
          sums[i % 2], a[i / 2][i % 2],
          wgmma_descriptor(tokens + offset / 16, Stage<D>::kGroupBytes));
    }
    wgmma_commit();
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
MOEKERN_DEVICE void multiply(Sums<D>& sums, StageWeights<D>& weights, Ring& ring, int rows,
                             int stages) {
  if constexpr (N < Stage<D>::kMaxTokens) {
    if (rows > N)
      return multiply<D, width_for(kHopper, D::kAllWidths, N + 1)>(sums, weights, ring, rows,
                                                                   stages);
  }
  // A wgmma costs as much for 8 tokens as for 32, and mma.sync gives the same bits.
  constexpr bool kWgmma = kHopper && N > 16;
#pragma unroll 1
  do {
    barrier_wait_watched(ring.full(), ring.parity);
    if constexpr (kWgmma) fence_async_proxy();  // cp.async wrote what wgmma reads
    weights.fetch(ring);
    if constexpr (kWgmma) multiply_stage_wgmma<D, N>(sums, weights, ring);
    if constexpr (!kWgmma) multiply_stage_mma<D, N>(sums, weights, ring);
    if (lane_index() == 0) barrier_arrive(ring.empty());
    ring.advance();
  } while (--stages > 0);
#pragma unroll
  for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[0][i]), "+f"(sums[1][i])::"memory");
}

// A thread's four rows by four of every 16 tokens.
struct Quad {
  float value[4][4];  // [row][token]

  MOEKERN_DEVICE static int token(int i) { return i / 2 * 8 + i % 2; }

  template <int kCount>
  MOEKERN_DEVICE void take(const float (&sums)[2][kCount], int index) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = i / 4, t = i % 4;
      value[row][t] = sums[row / 2][8 * index + t / 2 * 4 + row % 2 * 2 + t % 2];
    }
  }

  // Registers cannot be indexed, but a jump can pick them.
  template <int kCount>
  MOEKERN_DEVICE void pick(const float (&sums)[2][kCount], int index) {
    // clang-format off
#define X(n) case n: if constexpr (8 * n < kCount) take(sums, n); break;
    switch (index) { X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) default: take(sums, 0); }
#undef X
    // clang-format on
  }
};

// Where a thread's results go.
struct Destination {
  Finish finish[4];
  int first_row, rows;  // of tokens, counted from this thread's first
  int column;           // the first of its rows of weights, if they are adjacent
};

template <class D>
MOEKERN_DEVICE void store_bf16(const Sums<D>& sums, const Rows& output, const Destination& d,
                               int tile_rows) {
  const int rows = 2 * d.column < output.stride ? d.rows : 0;
  u8* to = output.row(d.first_row) + 2 * d.column;
#pragma unroll
  for (int index = 0; index < Stage<D>::kMaxTokens / 16; ++index) {
    if (16 * index >= tile_rows) break;
    Quad quad;
    quad.take(sums, index);
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const auto value = [&](int row) { return d.finish[row](quad.value[row][t]); };
      uint2 packed = {Bf16Pairs::pack(value(0), value(1)), Bf16Pairs::pack(value(2), value(3))};
      asm volatile("" : "+r"(packed.x), "+r"(packed.y));  // keeps the arithmetic out of the branch
      const int token = 16 * index + Quad::token(t);
      if (token < rows) *reinterpret_cast<uint2*>(row_address(to, token, output.stride)) = packed;
    }
  }
}

MOEKERN_DEVICE void store_float32(const LayerCall& call, int fc, const Quad& quad,
                                  const Destination& d, int first_token) {
  const Rows& output = call.projection(fc).output;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const int token = first_token + Quad::token(t);
    if (token >= d.rows || d.column >= output.stride / 4) continue;
    const float scale = input_scale(call, fc, d.first_row + token);
    const auto value = [&](int row) { return d.finish[row](quad.value[row][t] * scale); };
    output.row<float4>(d.first_row + token)[d.column / 4] = {value(0), value(1), value(2),
                                                             value(3)};
  }
}

MOEKERN_DEVICE void store_activated(const LayerCall& call, const ActivationValues& values,
                                    Quad& quad, const Destination& d, int first_token) {
  const Activation& activation = call.activation;
  const bool interleaved = activation.gate_layout == GateLayout::Interleaved;
  float gate[8], up[8];
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const auto value = [&](int row) { return d.finish[row](quad.value[row][t]); };
    gate[t] = value(0), gate[4 + t] = interleaved ? value(2) : value(1);
    up[t] = interleaved ? value(1) : value(2), up[4 + t] = value(3);
  }
  // Without a gate, what stands in `up` is two more columns.
#pragma unroll 1
  for (int extra = 0; extra < (activation.gated() ? 2 : 4); extra += 2) {
    activate(activation.type, gate, up, values);
    const int column = activation.gated() ? d.column / 2 : d.column + extra;
    u8* to = call.fc2.input.row(d.first_row + first_token) + 2 * column;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      u32 packed = Bf16Pairs::pack(gate[t], gate[4 + t]);
      asm volatile("" : "+r"(packed));
      if (first_token + Quad::token(t) < d.rows && column < call.inner()) {
        *reinterpret_cast<u32*>(row_address(to, Quad::token(t), call.fc2.input.stride)) = packed;
      }
      gate[t] = up[t], gate[4 + t] = up[4 + t];
    }
  }
}

template <class D>
MOEKERN_DEVICE void store_results(const LayerCall& call, const Job& job, const Sums<D>& sums) {
  const int g = lane_index() / 4, first_token = lane_index() % 4 * 2;
  Destination d{{},
                job.first_row + first_token,
                job.rows - first_token,
                job.slice * kSliceRows + pair_row(false, 0, g)};
  finish_rows<D>(d.finish, call, job.fc, job.expert, job.scales, [&](int i) {
    const int row = pair_row(is_paired(call, job.fc), i / 2, g) + i % 2;
    return box_row(call, job.fc, job.slice, row / kBoxRows) + row % kBoxRows;
  });
  constexpr bool kBf16 = D::kOperand == Element::BF16;
  if (kBf16 && job.fc == kFc2 && call.fc2.output.type == Element::BF16)
    return store_bf16<D>(sums, call.fc2.output, d, job.rows);

  const bool activated = kBf16 && job.fc == kFc1 && call.fused_activation;
  const ActivationValues values =
      activated ? call.activation.values(job.expert) : ActivationValues{};
#pragma unroll 1
  for (int index = 0; 16 * index < job.rows; ++index) {
    Quad quad;
    quad.pick(sums, index);
    if (activated) {
      store_activated(call, values, quad, d, 16 * index);
    } else {
      store_float32(call, job.fc, quad, d, 16 * index);
    }
  }
}

template <class D>
MOEKERN_DEVICE void consume(const LayerCall& call, const Control& control, Ring ring) {
  for (;;) {
    barrier_wait_watched(ring.full(), ring.parity);
    // In uniform registers, the job costs the K loop none of its own.
    const Job job = warp_uniform(control.job[ring.stage]);
    if (job.fc == kExit) {
      if (lane_index() == 0) barrier_arrive(ring.empty());
      return;
    }
    const Matrix& m = call.projection(job.fc).weights;
    StageWeights<D> weights(m, ring, is_paired(call, job.fc), D::gain(job.scales.bound));
    Sums<D> sums = {};  // all of it: an undefined tail would stay live across the loop and spill
    multiply<D, width_for(kHopper, D::kAllWidths, 1)>(sums, weights, ring, job.rows,
                                                      ceil_div(m.columns, Stage<D>::kColumns));
    store_results<D>(call, job, sums);
    __syncwarp();
    if (job.signal && lane_index() == 0) counter_signal(call.sorting.counters + job.signal);
    __syncwarp();  // or ptxas takes the whole loop for divergent, and gives it no uniform registers
  }
}

template <class D>
__global__ __launch_bounds__(kTiledThreads,
                             1) void kernel(const __grid_constant__ LayerCall call,
                                            const __grid_constant__ TiledShape shape) {
  extern __shared__ __align__(1024) u8 shared[];
  Control& control = *reinterpret_cast<Control*>(shared);
  const Ring ring{shape, u32(warp_uniform(shared_address(shared)))};
  if (threadIdx.x < shape.stages) {
    barrier_init(ring.full() + 8 * threadIdx.x, kProducerThreads + kProducerWarps);
    barrier_init(ring.empty() + 8 * threadIdx.x, kConsumerWarps);
    if constexpr (kHopper) fence_async_proxy();
  }
  if constexpr (kHopper) {
    if (threadIdx.x >= shape.first_fc && threadIdx.x <= shape.last_fc) {
      prefetch_tensor_map(&shape.maps[threadIdx.x].codes);
      if (D::kScaling != Scaling::None) prefetch_tensor_map(&shape.maps[threadIdx.x].scales);
    }
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp_index() < kProducerWarps) {
    if constexpr (kHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
    produce<D>(call, control, ring);
  } else {
    if constexpr (kHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    consume<D>(call, control, ring);
  }
}

template <int... kIndex>
const void* kernel_at(int decoder, std::integer_sequence<int, kIndex...>) {
  const void* kernels[] = {reinterpret_cast<const void*>(kernel<Decoder<kIndex>>)...};
  return kernels[decoder];
}

}  // namespace

const void* tiled_kernel(int decoder) {
  return kernel_at(decoder, std::make_integer_sequence<int, kDecoderCount>{});
}

}  // namespace moekern::cuda::MOEKERN_ARCH
