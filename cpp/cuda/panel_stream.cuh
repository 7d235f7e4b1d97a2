// One warp's pipeline: it feeds itself 16 rows at a time, so no warp waits for another.
#pragma once

#include "cuda/arch.h"
#include "cuda/decoder.cuh"
#include "cuda/streaming.h"

namespace moekern::cuda::MOEKERN_ARCH {

// A task is one panel of one tile's expert. A block's warps take its tasks by turns.
struct Tasks {
  int begin, end;
  Divisor per_tile;
  int first_panel, last_panel;  // tasks past the last panel repeat it
  // If gate and up are two ranges, even and odd tasks take one each. These are their first panels.
  bool paired;
  int odd_first_panel;

  MOEKERN_DEVICE int tile(int task) const { return per_tile.quotient(task); }
  MOEKERN_DEVICE int panel(int task, int tile) const {
    const int index = task - tile * per_tile.value;
    return paired ? (index % 2 ? odd_first_panel : first_panel) + index / 2 : min(first_panel + index, last_panel);
  }
};

template <class D>
class PanelStream {
 public:
  static constexpr bool kBulk = kHopper && D::kPacked;
  static constexpr int kGranule = granule_columns(D::kElement);

  MOEKERN_DEVICE static void init_barriers(StreamControl& control) {
    if (lane_index() < kStreamDepth) {
      barrier_init(shared_address(&control.barriers[threadIdx.x / 32][lane_index()]), kBulk ? 1 : 32);
    }
    if constexpr (kBulk) fence_async_proxy();
  }

  // Starts to fetch.
  MOEKERN_DEVICE PanelStream(const Matrix& m, const StreamShape& shape, const StreamControl& control, const Tasks& tasks)
      : m_(m), shape_(shape), control_(control), tasks_(tasks), warp_(warp_index()), task_(tasks.begin + warp_) {
#pragma unroll 1
    for (int slot = 0; slot < shape.depth; ++slot) request(slot);
  }

  // Adds the next task's panel times the inputs, in ascending steps of 16 k. `input` is this
  // lane's ldmatrix address.
  MOEKERN_DEVICE void accumulate(float (&sum)[4], u32 input, int gain) {
    const u32 table_address = shared_address(&control_) + shape_.tables_at + warp_ * shape_.table_bytes;
    const Table table(m_, table_address, gain);
#pragma unroll 1
    for (int column = 0; column < m_.columns;) {
      barrier_wait(barrier(slot_), parity_);
      int offset = 0;
#pragma unroll 1
      do {
        multiply_granule(sum, input + 2 * column, table, offset);
        offset += kGranule, column += kGranule;
      } while (offset < shape_.chunk_columns && column < m_.columns);
      __syncwarp();
      request(slot_);
      if (++slot_ == shape_.depth) slot_ = 0, parity_ ^= 1;
    }
  }

 private:
  static constexpr int kSpan = 128, kColumnBytes = D::kBits * kPanelRows / 8;
  using Table = ScaleTable<D, kPanelRows / 2, kGranule>;
  using Codes = Fragments<D, kSpan, kAtomBytes>;

  MOEKERN_DEVICE u32 barrier(int slot) const { return shared_address(&control_.barriers[warp_][slot]); }
  MOEKERN_DEVICE u32 chunk(int slot) const {
    return shared_address(&control_) + shape_.rings_at + (warp_ * shape_.depth + slot) * shape_.chunk_bytes;
  }

  // Past the end of K the inputs and the scales are zero, and any packed code is finite.
  MOEKERN_DEVICE void multiply_granule(float (&sum)[4], u32 input, const Table& table, int offset) {
    const int pair = lane_index() / 4, filled_pair = lane_index() % (kPanelRows / 2);
    const u32 base = chunk(slot_), group = D::kFixedGroup ? u32(offset) / D::kStep : offset >> m_.group_shift;
    const auto cell = [&](int at, int bytes, int pair) { return base + at + group * bytes + pair * (bytes >> 3); };
    table.fill(cell(shape_.scales_in_chunk, cell_bytes(m_.scales), filled_pair),
               cell(shape_.zeros_in_chunk, cell_bytes(m_.zeros), filled_pair));
    const u32 stored = cell(shape_.scales_in_chunk, kPanelRows * D::kDirectBytes, pair);
    const u32 codes = base + offset * kColumnBytes + Codes::lane_offset(2 * pair);
    Codes fragments;
    typename D::Scales scales;
    u32 a[4], b[4];
#pragma unroll
    for (int k = 0; k < kGranule; k += kPlaneColumns) {
      if (k % kSpan == 0) fragments.fetch(codes + panel_bytes(D::kElement, k));
      if (k % D::kStep == 0) scales = table.at(pair, k, stored);
      if (k % 32 == 0) load_matrices(b, input + 2 * k);
      fragments.decode(a, k % kSpan / kPlaneColumns, scales);
      D::P::mma(sum, a, b[k % 32 / 8], b[k % 32 / 8 + 1]);
    }
  }

  MOEKERN_DEVICE void request(int slot) {
    if (task_ >= tasks_.end) return;
    if (column_ == 0) {
      const int tile = tasks_.tile(task_);
      expert_ = warp_uniform(control_.expert[tile]), panel_ = tasks_.panel(task_, tile);
    }
    const int columns = min(shape_.chunk_columns, (m_.columns + kSlabColumns - 1 & -kSlabColumns) - column_);
    const int groups = min(max(shape_.chunk_groups, 1), m_.groups() - group_), code_bytes = columns * kColumnBytes;
    const int scale_bytes = D::kScaling == Scaling::None ? 0 : groups * cell_bytes(m_.scales);
    const int zero_bytes = D::kAffine ? groups * cell_bytes(m_.zeros) : 0;
    const u32 to = chunk(slot), full = barrier(slot);
    if (D::kScaling != Scaling::None && groups < shape_.chunk_groups) {
      clear(to + shape_.scales_in_chunk + scale_bytes, to + shape_.zeros_in_chunk);
      clear(to + shape_.zeros_in_chunk + zero_bytes, to + shape_.chunk_bytes);
    }
    const auto copy = [&](int at, const u8* from, int bytes) {
      if constexpr (kBulk) {
        copy_bulk(to + at, from, bytes, full, cache_policy(true));
      } else {
#pragma unroll 1
        for (int i = 16 * lane_index(); i < bytes; i += 512) copy_async(to + at + i, from + i, true);
      }
    };

    if (!kBulk || elect_one()) {
      if constexpr (kBulk) barrier_arrive_expecting(full, code_bytes + scale_bytes + zero_bytes);
      if constexpr (D::kPacked) {
        copy(0, m_.codes.at(expert_, panel_) + column_ * kColumnBytes, code_bytes);
      } else {
        copy_rows(to, round_up(columns, kGranule));
      }
      if (D::kScaling != Scaling::None) copy(shape_.scales_in_chunk, m_.scales.at(expert_, panel_, group_), scale_bytes);
      if (zero_bytes) copy(shape_.zeros_in_chunk, m_.zeros.at(expert_, panel_, group_), zero_bytes);
      if constexpr (!kBulk) barrier_arrive_after_copies(full);
    }
    column_ += shape_.chunk_columns, group_ += shape_.chunk_groups;
    if (column_ >= m_.columns) column_ = group_ = 0, task_ += shape_.warps;
  }

  MOEKERN_DEVICE static void clear(u32 begin, u32 end) {
#pragma unroll 1
    for (u32 at = begin + 16 * lane_index(); at < end; at += 512) store_shared(at, uint4{});
    if constexpr (kBulk) fence_async_proxy();
    __syncwarp();
  }

  // Each instruction takes 256 bytes of a pair of rows, and zeros where the matrix ends.
  MOEKERN_DEVICE void copy_rows(u32 to, int columns) const {
    constexpr int kBytes = D::kBits / 8;
    const int piece = lane_index() % 16, second = lane_index() / 16;
    const int first_row = panel_ * kPanelRows + second;
    const u8* from = m_.codes.at(expert_, first_row) + column_ * kBytes;
    to += (piece / 8 * 2 + second) * kAtomBytes;
#pragma unroll 1
    for (int byte = 16 * piece; byte < columns * kBytes; byte += 256, to += 4 * kAtomBytes) {
      const int rows = byte < (m_.columns - column_) * kBytes ? m_.rows - first_row : 0;
#pragma unroll
      for (int pair = 0; pair < kPanelRows / 2; ++pair) {
        copy_async(to + swizzled(pair, piece % 8), from + byte + 2 * pair * m_.codes.stride[1], 2 * pair < rows);
      }
    }
  }

  const Matrix& m_;
  const StreamShape& shape_;
  const StreamControl& control_;
  const Tasks& tasks_;
  const int warp_;
  int slot_ = 0, parity_ = 0;               // of the chunk to multiply next
  int task_, column_ = 0, group_ = 0, expert_, panel_;  // of the chunk to request next
};

}  // namespace moekern::cuda::MOEKERN_ARCH
