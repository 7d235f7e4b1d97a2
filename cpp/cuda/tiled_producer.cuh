// The tiled kernel's producer warps: they draw work from a queue and fill a ring of stages.
#pragma once

#include "cuda/arch.h"
#include "cuda/decoder.cuh"
#include "cuda/tiled.h"

namespace moekern::cuda::MOEKERN_ARCH {

constexpr int kProducerThreads = 32 * kProducerWarps, kExit = -1;
// Row-major weights lie as four ranges of atoms, one for each of a consumer thread's rows.
constexpr int kRowRangeBytes = kSliceRows / 4 * kAtomRowBytes;

template <class D>
struct Stage {
  static constexpr int kColumns = stage_columns(D::kElement),
                       kCodeBytes = stage_code_bytes(D::kElement);
  static constexpr int kPanelBytes = panel_bytes(D::kElement, kColumns);
  static constexpr int kGroupBytes =
      8 * 2 * kColumns;  // of eight tokens: an atom for every 64 columns
  static constexpr int kMaxTokens = width_for(kHopper, D::kAllWidths, 256);
};

// What the consumers are to do; it travels with the first stage of a slice.
struct Job {
  int fc, expert, first_row, rows, slice;
  ExpertScales scales;
  int signal;  // the counter to raise once the result is stored, or 0
};

struct Control {
  u64 full[kMaxStages], empty[kMaxStages];
  Job job[kMaxStages];
  int item[2];
};
static_assert(sizeof(Control) <= kControlBytes);

struct Ring {
  const TiledShape& shape;
  u32 base;
  int stage = 0, parity = 0;

  MOEKERN_DEVICE u32 full() const { return base + offsetof(Control, full) + 8 * stage; }
  MOEKERN_DEVICE u32 empty() const { return base + offsetof(Control, empty) + 8 * stage; }
  MOEKERN_DEVICE u32 codes() const { return base + kControlBytes + stage * shape.stage_bytes; }
  MOEKERN_DEVICE u32 scales() const {
    return base + shape.scales_at + stage * shape.scale_stage_bytes;
  }
  MOEKERN_DEVICE u32 zeros() const { return scales() + shape.zeros_in_stage; }
  MOEKERN_DEVICE void advance() {
    if (++stage == shape.stages) stage = 0, parity ^= 1;
  }
};

// Bytes of one panel's scales, or zeros, in a stage.
template <class D>
MOEKERN_DEVICE int stage_cells(const Matrix& m, const View& view) {
  return group_count(Stage<D>::kColumns, m.group_shift) * cell_bytes(view);
}

// The first row of each half of a slice.
MOEKERN_DEVICE int box_row(const LayerCall& call, int fc, int slice, int box) {
  if (!is_paired(call, fc)) return slice * kSliceRows + box * kBoxRows;
  const int column = slice * kBoxRows;
  return box ? call.activation.up_row(column, call.inner())
             : call.activation.gate_row(column, call.inner());
}

// One warp's part in fetching the weights of a slice. Warps 0 and 1 take a box of packed codes
// each, and warps 2 and 3 a box of scales; of row-major codes every warp takes one range.
template <class D>
class WeightLoader {
 public:
  MOEKERN_DEVICE WeightLoader(const LayerCall& call, const TiledShape& shape, int fc, int expert,
                              int slice, u64 policy)
      : m_(call.projection(fc).weights),
        maps_(shape.maps[fc]),
        policy_(policy),
        warp_(warp_index()),
        expert_(expert) {
    const bool paired = is_paired(call, fc);
    panel_ = box_row(call, fc, slice, warp_ % 2) / kPanelRows;
    row_ = paired ? box_row(call, fc, slice, warp_ / 2) + warp_ % 2 : slice * kSliceRows + warp_;
    row_step_ = paired ? 2 : 4;
  }

  // The caller has posted any job, which this warp's arrival publishes.
  MOEKERN_DEVICE void fetch(const Ring& ring, int column) const {
    const bool takes_codes = !D::kPacked || warp_ < 2,
               takes_scales = D::kScaling != Scaling::None && warp_ >= 2;
    const int scale_bytes = stage_cells<D>(m_, m_.scales),
              zero_bytes = D::kAffine ? stage_cells<D>(m_, m_.zeros) : 0;
    const bool leader = elect_one();
    if constexpr (kHopper) {
      if (!leader) return;
      barrier_arrive_expecting(ring.full(),
                               takes_codes * Stage<D>::kCodeBytes / (D::kPacked ? 2 : 4) +
                                   takes_scales * kBoxPanels * (scale_bytes + zero_bytes));
    } else if (leader) {
      barrier_arrive(ring.full());
    }
    if constexpr (!D::kPacked) {
      copy_range(ring, column * D::kBits / 8);
    } else if (takes_codes) {
      copy_panels(ring, ring.codes(), m_.codes, maps_.codes, panel_bytes(D::kElement, column),
                  Stage<D>::kPanelBytes);
    }
    if (!takes_scales) return;
    const int group = column >> m_.group_shift;
    copy_panels(ring, ring.scales(), m_.scales, maps_.scales, group * cell_bytes(m_.scales),
                scale_bytes);
    if (zero_bytes)
      copy_panels(ring, ring.zeros(), m_.zeros, maps_.zeros, group * cell_bytes(m_.zeros),
                  zero_bytes);
  }

 private:
  MOEKERN_DEVICE void copy_panels(const Ring& ring, u32 to, const View& view,
                                  const CUtensorMap& map, int first_byte, int bytes) const {
    to += warp_ % 2 * kBoxPanels * bytes;
    if constexpr (kHopper) {
      copy_box(to, &map, first_byte / 8, panel_, expert_, ring.full(), policy_);
    } else {
#pragma unroll 4
      for (u32 i = 16 * lane_index(); i < kBoxPanels * bytes; i += 512) {
        const int panel = panel_ + i / bytes, byte = first_byte + i % bytes;
        copy_async(to + i, view.at(expert_, panel) + byte,
                   panel < m_.panels() && byte < view.stride[1]);
      }
    }
  }

  MOEKERN_DEVICE void copy_range(const Ring& ring, int first_byte) const {
    const u32 to = ring.codes() + warp_ * kRowRangeBytes;
    if constexpr (kHopper) {
      copy_box(to, &maps_.codes, first_byte / 8, row_, expert_, ring.full(), policy_);
    } else {
      const int piece = lane_index() % 8, byte = first_byte + 16 * piece;
#pragma unroll 4
      for (int i = lane_index() / 8; i < kSliceRows / 4; i += 4) {
        const int row = row_ + i * row_step_;
        const bool valid = row < m_.rows && byte < m_.columns * D::kBits / 8;
        copy_async(to + swizzled(i, piece), m_.codes.at(expert_, row) + byte, valid);
      }
    }
  }

  const Matrix& m_;
  const TensorMaps& maps_;
  u64 policy_;
  int warp_, expert_, panel_, row_, row_step_;
};

// One thread's part in gathering a tile's tokens.
template <class D>
class TokenLoader {
 public:
  // The last pass repeats the tile's last row, so that every thread takes the same branches.
  MOEKERN_DEVICE TokenLoader(const LayerCall& call, int fc, const Tile& tile)
      : passes_(ceil_div(tile.rows, kPassTokens)) {
    const Projection& p = call.projection(fc);
    const u32 row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    from_ = p.input.data + 16 * piece, stride_ = p.input.stride,
    columns_ = p.weights.columns - 8 * piece;
    to_ = Stage<D>::kCodeBytes + row / 8 * Stage<D>::kGroupBytes + piece / 8 * kAtomBytes +
          swizzled(row % 8, piece % 8);
    const bool by_token = fc == kFc1 && !call.input_per_row();
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int sorted = tile.first_row + min(row + i * kPassTokens, tile.rows - 1);
      source_[i] = by_token && i < passes_ ? __ldcg(call.sorting.token_of_row + sorted) : sorted;
    }
  }

  // Rows past those keep stale data, which reaches only sums that are never stored.
  MOEKERN_DEVICE void fetch(const Ring& ring, int column) const {
    const u32 to = ring.codes() + to_;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i % 2 == 0 && i >= passes_) break;
      const u8* source = row_address(from_ + 2 * column, source_[i], stride_);
      if (i < passes_)
        copy_async(to + i * kPassTokens / 8 * Stage<D>::kGroupBytes, source, column < columns_);
    }
    barrier_arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kPieces = Stage<D>::kColumns / 8, kPassTokens = kProducerThreads / kPieces;
  static constexpr int kPasses = Stage<D>::kMaxTokens / kPassTokens;

  const u8* from_;
  int passes_, columns_;
  u32 to_, stride_, source_[kPasses];
};

// Adjacent slices of one projection for one tile.
struct Item {
  int fc, tile, slice, slices;
};

// All of FC1 comes first. Items are claimed in ascending order, by running blocks only, and wait
// only for lower ones, so the queue cannot deadlock however few blocks are resident.
struct ItemQueue {
  // Within a band of tiles the slice varies slowest. Tiles of one expert then read its weights at
  // the same time, and only one of them goes to HBM.
  static constexpr int kBand = 16;

  const TiledShape& shape;
  int tiles;

  MOEKERN_DEVICE int span(int fc) const { return fc == kFc1 ? 1 : shape.span; }
  MOEKERN_DEVICE int per_tile(int fc) const { return ceil_div(shape.slices[fc], span(fc)); }
  MOEKERN_DEVICE int size() const { return tiles * (per_tile(kFc1) + per_tile(kFc2)); }

  MOEKERN_DEVICE Item operator[](u32 n) const {
    const int fc = n < tiles * per_tile(kFc1) ? kFc1 : kFc2;
    if (fc == kFc2) n -= tiles * per_tile(kFc1);
    const u32 first = n / (kBand * per_tile(fc)) * kBand, band = min(kBand, tiles - first);
    n -= first * per_tile(fc);
    const int slice = n / band * span(fc);
    return {fc, int(first + n % band), slice, min(span(fc), shape.slices[fc] - slice)};
  }
};

template <class D>
MOEKERN_DEVICE void load_item(const LayerCall& call, Control& control, Ring& ring, const Item& item,
                              u64 policy) {
  const TiledShape& shape = ring.shape;
  const Matrix& m = call.projection(item.fc).weights;
  const int4 stored = __ldcg(reinterpret_cast<const int4*>(call.sorting.tiles + item.tile));
  const Tile tile{warp_uniform(stored.x), stored.y, warp_uniform(stored.z)};
  const ExpertScales scales = D::expert_scales(m, tile.expert);
  const int progress = kTileProgress + item.tile;
  const bool both = shape.first_fc != shape.last_fc;
  const TokenLoader<D> tokens(call, item.fc, tile);
  if (both && item.fc == kFc2)
    counter_wait(call.sorting.counters + progress, kConsumerWarps * shape.slices[kFc1]);

#pragma unroll 1
  for (int slice = item.slice; slice < item.slice + item.slices; ++slice) {
    const WeightLoader<D> weights(call, shape, item.fc, tile.expert, slice, policy);
#pragma unroll 1
    for (int column = 0; column < m.columns; column += Stage<D>::kColumns, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);
      if (column == 0 && threadIdx.x == 0) {
        const int signal = both && item.fc == kFc1 ? progress : 0;
        control.job[ring.stage] = {item.fc, tile.expert, tile.first_row, tile.rows,
                                   slice,   scales,      signal};
      }
      __syncwarp();
      weights.fetch(ring, column);
      tokens.fetch(ring, column);
    }
  }
}

template <class D>
MOEKERN_DEVICE void produce(const LayerCall& call, Control& control, Ring ring) {
  const u64 policy = cache_policy(ring.shape.read_once);
  int* const next_item = call.sorting.counters + kNextItem + ring.shape.first_fc;
  int next = threadIdx.x == 0 ? atomicAdd(next_item, 1) : 0;
  const ItemQueue queue{ring.shape, __ldcg(call.sorting.counters + kTileCount)};
  for (int flip = 0;; flip ^= 1) {
    if (threadIdx.x == 0) control.item[flip] = next;
    sync_warps(1, kProducerWarps);
    const int n = warp_uniform(control.item[flip]);
    if (n >= queue.size()) break;
    // Claimed now and read after the loads, which hides the round trip. Not so near the end, where
    // a block that holds two items would leave another with none.
    const bool early = n + 2 * gridDim.x < queue.size();
    if (threadIdx.x == 0 && early) next = atomicAdd(next_item, 1);
    load_item<D>(call, control, ring, queue[n], policy);
    if (threadIdx.x == 0 && !early) next = atomicAdd(next_item, 1);
  }

  barrier_wait(ring.empty(), ring.parity ^ 1);
  if (threadIdx.x == 0) control.job[ring.stage].fc = kExit;
  if (lane_index() == 0) barrier_arrive(ring.full());
  barrier_arrive(ring.full());
  barrier_wait(ring.empty(), ring.parity);
  commit_copies();
  wait_for_committed_copies();
}

}  // namespace moekern::cuda::MOEKERN_ARCH
