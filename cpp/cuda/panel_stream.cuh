// One warp's pipeline: it feeds itself 16 rows at a time, so no warp waits for another.
#pragma once

#include "cuda/fp8.cuh"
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
    return paired ? (index % 2 ? odd_first_panel : first_panel) + index / 2
                  : min(first_panel + index, last_panel);
  }
};

// Which of a block's tasks a warp takes, and which of their columns. `splits` is a constant of the
// kernel, so that one which never splits K pays nothing for it.
struct Share {
  bool splits;
  int part, taker, first_column, end_column, longest_part;
  bool spare;

  MOEKERN_DEVICE Share(const Matrix& m, const StreamShape& shape, bool splits)
      : splits(splits),
        part(splits ? shape.takers.quotient(warp_index()) : 0),
        taker(warp_index() - part * shape.takers.value),
        first_column(part * shape.part_columns),
        end_column(splits ? min(first_column + shape.part_columns, m.columns) : m.columns),
        longest_part(splits ? shape.part_columns : m.columns),
        spare(splits ? part >= shape.parts : taker >= shape.takers.value) {}
};

template <class D>
class PanelStream {
 public:
  static constexpr bool kBulk = kHopper && D::kPacked;
  static constexpr int kGranule = granule_columns(D::kElement);

  MOEKERN_DEVICE static void init_barriers(StreamControl& control) {
    if (lane_index() < kStreamDepth) {
      barrier_init(shared_address(&control.barriers[threadIdx.x / 32][lane_index()]),
                   kBulk ? 1 : 32);
    }
    if constexpr (kBulk) fence_async_proxy();
  }

  // Starts to fetch.
  MOEKERN_DEVICE PanelStream(const Matrix& m, const StreamShape& shape,
                             const StreamControl& control, const Tasks& tasks, bool splits)
      : m_(m),
        shape_(shape),
        control_(control),
        tasks_(tasks),
        warp_(warp_index()),
        share_(m, shape, splits),
        task_(D::kFp8 && share_.spare ? tasks.end : tasks.begin + share_.taker),
        column_(share_.first_column) {
#pragma unroll 1
    for (int slot = 0; slot < shape.depth; ++slot) request(slot);
  }

  MOEKERN_DEVICE const Share& share() const { return share_; }

  // Adds the next task's panel times the inputs, in ascending steps of 16 k. `input` is this
  // lane's ldmatrix address.
  MOEKERN_DEVICE void accumulate(float (&sum)[4], u32 input, int gain) {
    const u32 table_address =
        shared_address(&control_) + shape_.tables_at + warp_ * shape_.table_bytes;
    const Table table(m_, table_address, gain);
    for_each_granule(true, [&](int column, const Addresses& at) {
      multiply_granule(sum, input + 2 * column, table, at);
    });
  }

  // Likewise in FP8, for all input rows. The whole warpgroup calls it, with or without tasks.
  // Calls use(group, sums, weights, the inputs' scales) for each group of its part.
  template <class Use>
  MOEKERN_DEVICE void multiply_fp8(int gain, bool has_task, Use use) {
    constexpr int kGroups = kGranule / kFp8Group;
    const u32 base = shared_address(&control_), constant = Fp8Weights<D>::constant(m_, gain);
    for_each_granule(has_task, [&](int column, const Addresses& at) {
      Fp8Weights<D> weights[kGroups] = {};
      u32 a[kGroups][kFp8Steps][4] = {};
      float group_sums[kGroups][kFp8StreamRoutes / 2];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (has_task) {
          const int cells = D::kPacked ? kFp8Steps * kPanelRows : cell_bytes(m_.scales);
          weights[group].fetch(at.codes + panel_bytes(D::kElement, group * kFp8Group),
                               at.scales + group * cells, constant);
#pragma unroll
          for (int step = 0; step < kFp8Steps; ++step) weights[group].decode(a[group][step], step);
        }
#pragma unroll
        for (int step = 0; step < kFp8Steps; ++step) pin(a[group][step]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kGroups * kFp8Steps; ++i) {
        const int group = i % kGroups, step = i / kGroups;
        const int k = column + group * kFp8Group + step * kFp8StepColumns;
        const u64 inputs = wgmma_plain_descriptor(
            (base + shape_.codes_at) / 16 + k / 16 * shape_.code_rows, 16 * shape_.code_rows);
        start_fp8_step<kFp8StreamRoutes>(group_sums[group], a[group][step], inputs, step);
      }
      wgmma_commit();
      wgmma_wait<0>();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int index = column / kFp8Group + group, first = share_.first_column;
        if (!has_task || first + index * kFp8Group >= m_.columns) break;
        use(index + u32(first) / kFp8Group, group_sums[group], weights[group],
            base + shape_.input_scales_at + index * kFp8StreamRoutes * sizeof(float));
      }
    });
  }

 private:
  static constexpr int kSpan = 128, kColumnBytes = D::kBits * kPanelRows / 8;
  using Table = ScaleTable<D, kPanelRows / 2, kGranule>;
  using Codes = Fragments<D, kSpan, kAtomBytes>;

  MOEKERN_DEVICE u32 barrier(int slot) const {
    return shared_address(&control_.barriers[warp_][slot]);
  }
  MOEKERN_DEVICE u32 chunk(int slot) const {
    return shared_address(&control_) + shape_.rings_at +
           (warp_ * shape_.depth + slot) * shape_.chunk_bytes;
  }

  // Where this lane finds its part of a granule.
  struct Addresses {
    u32 codes, scales, zeros;

    MOEKERN_DEVICE void advance(const Matrix& m) {
      const int groups = D::kFixedGroup ? kGranule / D::kStep : kGranule >> m.group_shift;
      codes += kGranule * kColumnBytes;
      scales += groups * (D::kScaling == Scaling::Direct ? kPanelRows * D::kDirectBytes
                                                         : cell_bytes(m.scales));
      zeros += groups * cell_bytes(m.zeros);
    }
  };

  // A lane reads the scales of its own pair of rows, or those that it puts in the table.
  MOEKERN_DEVICE Addresses addresses() const {
    const int own = lane_index() / 4, pair = D::kScaling == Scaling::Sums ? 0
                                             : D::kScaling == Scaling::Direct
                                                 ? own
                                                 : lane_index() % (kPanelRows / 2);
    const u32 base = chunk(slot_);
    return {base + Codes::lane_offset(2 * own),
            base + shape_.scales_in_chunk + pair * (cell_bytes(m_.scales) >> 3),
            base + shape_.zeros_in_chunk + pair * (cell_bytes(m_.zeros) >> 3)};
  }

  template <class Multiply>
  MOEKERN_DEVICE void for_each_granule(bool has_task, Multiply multiply) {
    // In FP8 the parts keep in step, so their columns all count from 0.
    const int last = D::kFp8 ? share_.longest_part : share_.end_column;
#pragma unroll 1
    for (int column = D::kFp8 ? 0 : share_.first_column; column < last;) {
      if (has_task && (!D::kFp8 || share_.first_column + column < m_.columns))
        barrier_wait(barrier(slot_), parity_);
      const int end = min(column + shape_.chunk_columns, last);
      Addresses at = addresses();
#pragma unroll 1
      do {
        multiply(column, at);
        at.advance(m_);
      } while ((column += kGranule) < end);
      __syncwarp();
      request(slot_);
      if (++slot_ == shape_.depth) slot_ = 0, parity_ ^= 1;
    }
  }

  // Past the end of K the inputs and the scales are zero, and any packed code is finite.
  MOEKERN_DEVICE void multiply_granule(float (&sum)[4], u32 input, const Table& table,
                                       const Addresses& at) {
    table.fill(at.scales, at.zeros);
    Codes fragments;
    typename D::Scales scales;
    u32 a[4], b[4];
#pragma unroll
    for (int k = 0; k < kGranule; k += kPlaneColumns) {
      if (k % kSpan == 0) fragments.fetch(at.codes + panel_bytes(D::kElement, k));
      if (k % D::kStep == 0) scales = table.at(lane_index() / 4, k, at.scales);
      if (k % 32 == 0) load_matrices(b, input + 2 * k);
      fragments.decode(a, k % kSpan / kPlaneColumns, scales);
      D::P::mma(sum, a, b[k % 32 / 8], b[k % 32 / 8 + 1]);
    }
  }

  MOEKERN_DEVICE void request(int slot) {
    if (task_ >= tasks_.end) return;
    if (column_ == share_.first_column) {
      const int tile = tasks_.tile(task_);
      expert_ = warp_uniform(control_.expert[tile]), panel_ = tasks_.panel(task_, tile);
    }
    const bool last = column_ + shape_.chunk_columns >= m_.columns;
    const ChunkBytes bytes = last ? shape_.last_chunk : shape_.whole_chunk;
    const u32 to = chunk(slot), full = barrier(slot);
    if (D::kScaling != Scaling::None && bytes.scales < shape_.whole_chunk.scales) {
      clear(to + shape_.scales_in_chunk + bytes.scales, to + shape_.zeros_in_chunk);
      clear(to + shape_.zeros_in_chunk + bytes.zeros, to + shape_.chunk_bytes);
    }
    // Arrays in panels are contiguous.
    const u32 panel = D::kBits == 8 ? expert_ * m_.scale_panels() + (panel_ >> m_.panel_shift)
                                    : expert_ * m_.panels() + panel_;
    const auto copy = [&](int at, const View& view, u32 offset, int count) {
      const u8* from = row_address(view.data, panel, view.stride[1]) + offset;
      if constexpr (kBulk) {
        copy_bulk(to + at, from, count, full, cache_policy(true));
      } else {
#pragma unroll 1
        for (int i = 16 * lane_index(); i < count; i += 512)
          copy_async(to + at + i, from + i, true);
      }
    };

    if (!kBulk || elect_one()) {
      const u32 group = column_ >> m_.group_shift;
      if constexpr (kBulk) barrier_arrive_expecting(full, bytes.codes + bytes.scales + bytes.zeros);
      if constexpr (D::kPacked) copy(0, m_.codes, column_ * kColumnBytes, bytes.codes);
      if constexpr (!D::kPacked) copy_rows(to, round_up(u32(bytes.codes) / kColumnBytes, kGranule));
      if (D::kScaling != Scaling::None)
        copy(shape_.scales_in_chunk, m_.scales, group * u32(m_.scales.stride[2]), bytes.scales);
      if (D::kAffine && bytes.zeros)
        copy(shape_.zeros_in_chunk, m_.zeros, group * u32(m_.zeros.stride[2]), bytes.zeros);
      if constexpr (!kBulk) barrier_arrive_after_copies(full);
    }
    column_ += shape_.chunk_columns;
    if (column_ >= share_.end_column) column_ = share_.first_column, task_ += shape_.takers.value;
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
        copy_async(to + swizzled(pair, piece % 8), from + byte + 2 * pair * m_.codes.stride[1],
                   2 * pair < rows);
      }
    }
  }

  const Matrix& m_;
  const StreamShape& shape_;
  const StreamControl& control_;
  const Tasks& tasks_;
  const int warp_;
  const Share share_;
  int slot_ = 0, parity_ = 0;           // of the chunk to multiply next
  int task_, column_, expert_, panel_;  // of the chunk to request next
};

}  // namespace moekern::cuda::MOEKERN_ARCH
