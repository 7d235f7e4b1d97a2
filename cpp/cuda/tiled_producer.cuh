// The tiled kernel's producer warps. Under load a trip to L2 takes microseconds, so those that
// choose a job and those that announce its end have a warp each, and two more fill the stages.
#pragma once

#include "cuda/fp8_input.cuh"
#include "cuda/tiled_ring.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

// One loader's box of a slice's weights.
template <class D>
class WeightLoader {
 public:
  MOEKERN_DEVICE WeightLoader(const LayerCall& call, const TiledShape& shape, const Job& job,
                              int slice, u64 policy)
      : m_(call.projection(job.fc).weights),
        maps_(shape.maps[job.fc]),
        policy_(policy),
        box_(warp_index()),
        expert_(job.expert),
        scale_panels_(D::kBits == 8 ? shape.scale_panels[job.fc] : kBoxPanels) {
    const bool paired = is_paired(call, job.fc);
    panel_ = box_row(call, job.fc, slice, box_) / kPanelRows;
    row_ = paired ? panel_ * kPanelRows : slice * kSliceRows + 2 * box_;
    row_step_ = paired ? 2 : 4;
  }

  MOEKERN_DEVICE void fetch(const Ring& ring, int column) const {
    const int scale_bytes = D::kScaling != Scaling::None ? stage_cells<D>(m_, m_.scales) : 0,
              zero_bytes = D::kAffine ? stage_cells<D>(m_, m_.zeros) : 0;
    const bool leader = elect_one();
    if constexpr (kHopper) {
      if (!leader) return;
      barrier_arrive_expecting(
          ring.full(), Stage<D>::kCodeBytes / 2 + scale_panels_ * (scale_bytes + zero_bytes));
    } else if (leader) {
      barrier_arrive(ring.full());
    }
    if constexpr (D::kPacked) {
      copy_panels(ring, ring.codes(), m_.codes, maps_.codes, panel_bytes(D::kElement, column),
                  Stage<D>::kPanelBytes);
    } else if (is_clustered<D>(ring.shape)) {
      if constexpr (kHopper) {
        copy_box_to_both(ring.codes() + (2 * box_ + rank_in_cluster()) * kRowRangeBytes,
                         &maps_.codes, column * D::kBits / 64, row_ + rank_in_cluster(), expert_,
                         ring.full(), policy_);
      }
    } else {
      for (int range = 0; range < 2; ++range) copy_range(ring, range, column * D::kBits / 8);
    }
    if constexpr (D::kScaling == Scaling::None) return;
    const int group = column >> m_.group_shift;
    copy_panels(ring, ring.scales(), m_.scales, maps_.scales, group * cell_bytes(m_.scales),
                scale_bytes);
    if (zero_bytes)
      copy_panels(ring, ring.zeros(), m_.zeros, maps_.zeros, group * cell_bytes(m_.zeros),
                  zero_bytes);
  }

 private:
  // Only row-major codes have fewer panels of scales than of weights.
  MOEKERN_DEVICE void copy_panels(const Ring& ring, u32 to, const View& view,
                                  const CUtensorMap& map, int first_byte, int bytes) const {
    const int first = D::kPacked ? panel_ : panel_ >> m_.panel_shift;
    to += box_ * kBoxPanels * bytes;
    if constexpr (kHopper) {
      copy_box(to, &map, first_byte / 8, first, expert_, ring.full(), policy_);
    } else {
#pragma unroll 4
      for (u32 i = 16 * lane_index(); i < scale_panels_ * bytes; i += 512) {
        const int panel = first + i / bytes, byte = first_byte + i % bytes;
        copy_async(to + i, view.at(expert_, panel) + byte,
                   panel < m_.scale_panels() && byte < view.stride[1]);
      }
    }
  }

  MOEKERN_DEVICE void copy_range(const Ring& ring, int range, int first_byte) const {
    const u32 to = ring.codes() + (2 * box_ + range) * kRowRangeBytes;
    if constexpr (kHopper) {
      copy_box(to, &maps_.codes, first_byte / 8, row_ + range, expert_, ring.full(), policy_);
    } else {
      const int piece = lane_index() % 8, byte = first_byte + 16 * piece;
#pragma unroll 4
      for (int i = lane_index() / 8; i < kSliceRows / 4; i += 4) {
        const int row = row_ + range + i * row_step_;
        const bool valid = row < m_.rows && byte < m_.columns * D::kBits / 8;
        copy_async(to + swizzled(i, piece), m_.codes.at(expert_, row) + byte, valid);
      }
    }
  }

  const Matrix& m_;
  const TensorMaps& maps_;
  u64 policy_;
  int box_, expert_, scale_panels_, panel_, row_, row_step_;
};

// Gathers a stage of a tile's tokens. Eight lanes take 128 bytes of each of four rows. Rows past
// the tile's keep stale data, which reaches only sums that are never stored.
template <class D>
MOEKERN_DEVICE void fetch_tokens(const Projection& p, const Slot& slot, int rows, const Ring& ring,
                                 int column) {
  using S = Stage<D>;
  constexpr int kBytes = bytes_of(D::kOperand), kPassRows = 16 * kLoaderWarps,
                kAtoms = S::kTokenBytes / kAtomRowBytes;
  const int first_row = threadIdx.x / 8 * 4, piece = threadIdx.x % 8;
  const int byte = kBytes * column + 16 * piece;
  const int bytes_left = (D::kFp8 ? Fp8Rows(p).code_bytes : kBytes * p.weights.columns) - byte;
  const u8* const from = p.input.data + byte;
  const u32 to = ring.codes() + S::kCodeBytes + first_row / 8 * S::kGroupBytes +
                 swizzled(first_row % 8, piece);
  const u32 stride = p.input.stride;
  // A copy holds its address for dozens of cycles, so each needs registers of its own.
#pragma unroll
  for (int first = 0; first < S::kMaxTokens; first += 2 * kPassRows) {
    if (first >= rows) break;
    const u8* sources[8];
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const uint4 four =
          *reinterpret_cast<const uint4*>(slot.sources + first + pass * kPassRows + first_row);
      const u32 indices[] = {four.x, four.y, four.z, four.w};
      for (int i = 0; i < 4; ++i) sources[4 * pass + i] = row_address(from, indices[i], stride);
    }
#pragma unroll
    for (const u8*& source : sources) asm volatile("" : "+l"(source));
    keep_order();
#pragma unroll
    for (int i = 0; i < 8 * kAtoms; ++i) {
      const int row = first + i / kAtoms / 4 * kPassRows, atom = i % kAtoms, j = i / kAtoms % 4;
      copy_async_if(row + first_row < rows,
                    (to ^ 16 * j) + row * S::kTokenBytes + j * kAtomRowBytes + atom * kAtomBytes,
                    sources[i / kAtoms] + atom * kAtomRowBytes, atom * kAtomRowBytes < bytes_left);
    }
    keep_order();
  }
  if constexpr (D::kFp8) {
    constexpr int kThreads = 32 * kLoaderWarps, kPasses = ceil_div(S::kMaxTokens, kThreads);
    const u8* sources[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      sources[i] =
          row_address(Fp8Rows(p).scale(column), slot.sources[i * kThreads + threadIdx.x], stride);
      asm volatile("" : "+l"(sources[i]));
    }
    keep_order();
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = i * kThreads + threadIdx.x;
      copy_word_async_if(row < rows, ring.token_scales() + 4 * row, sources[i]);
    }
  }
  __syncwarp();
  barrier_arrive_after_copies(ring.full());
}

template <class D>
MOEKERN_DEVICE void load(const LayerCall& call, Ring ring) {
  constexpr int kLead = 5;  // stages before a job's end that the next is claimed
  for (JobRing jobs;; ++jobs.count) {
    barrier_wait(jobs.posted(), jobs.parity());
    const Slot& slot = jobs.slot();
    const Job job = warp_uniform(slot.job);
    if (job.fc == kExit) break;
    const Projection& p = call.projection(job.fc);
    const u64 policy = cache_policy(warp_uniform(slot.read_once));
    const int stages = ceil_div(u32(p.weights.columns), Stage<D>::kColumns);
    int until_wanted = max((job.end_slice - job.first_slice) * stages - kLead, 0);
#pragma unroll 1
    for (int slice = job.first_slice; slice < job.end_slice; ++slice) {
      const WeightLoader<D> weights(call, ring.shape, job, slice, policy);
#pragma unroll 1
      for (int column = 0; column < p.weights.columns; column += Stage<D>::kColumns) {
        if (until_wanted-- == 0 && threadIdx.x == 0)
          barrier_arrive(shared_address(&control().wanted));
        barrier_wait(ring.empty(), ring.parity ^ 1);
        __syncwarp();
        weights.fetch(ring, column);
        __syncwarp();
        fetch_tokens<D>(p, slot, job.rows, ring, column);
        ring.advance();
      }
    }
  }
  commit_copies();
  wait_for_committed_copies();
}

struct Item {
  int fc, tile, slice;
};

// All of FC1 comes first. Items are claimed in ascending order, by running blocks only, and wait
// only for lower ones, so the queue cannot deadlock however few blocks are resident.
struct ItemQueue {
  const TiledShape& shape;
  int tiles;

  MOEKERN_DEVICE int span(int fc) const { return fc == kFc1 ? 1 : shape.span; }
  MOEKERN_DEVICE u32 per_tile(int fc) const { return ceil_div(u32(shape.slices[fc]), span(fc)); }
  MOEKERN_DEVICE u32 size() const { return tiles * (per_tile(kFc1) + per_tile(kFc2)); }

  // Within a band of tiles the slice varies slowest.
  MOEKERN_DEVICE Item operator[](u32 n) const {
    const int fc = n < tiles * per_tile(kFc1) ? kFc1 : kFc2;
    if (fc == kFc2) n -= tiles * per_tile(kFc1);
    const u32 whole = shape.band[fc], first = n / (whole * per_tile(fc)) * whole;
    const u32 band = min(whole, tiles - first);
    n -= first * per_tile(fc);
    return {fc, int(first + n % band), int(n / band * span(fc))};
  }
};

// The next item, which is the same for both blocks of a cluster.
template <class D>
MOEKERN_DEVICE u32 claim(int* counter, const TiledShape& shape, u32 count) {
  u32 item = 0;
  if (lane_index() == 0) {
    const bool receives = is_clustered<D>(shape) && rank_in_cluster() == 1;
    if (!receives) item = atomicAdd(counter, 1);
    if constexpr (kHopper) {
      const u32 box = shared_address(control().mail + count % kMailboxes);
      const u32 mailed = shared_address(control().mailed + count % kMailboxes);
      if (receives) {
        barrier_arrive_expecting(mailed, sizeof item);
        barrier_wait(mailed, count / kMailboxes % 2);
        item = load_shared_32(box);
      } else if (is_clustered<D>(shape)) {
        send_word(address_in_block(box, 1), item, address_in_block(mailed, 1));
      }
    }
  }
  return warp_uniform(item);
}

// Claims each item as late as hides the latency: a block that holds two near the end would leave
// another with none.
template <class D>
MOEKERN_DEVICE void schedule(const LayerCall& call, const TiledShape& shape) {
  const Sorting& sorting = call.sorting;
  const ItemQueue queue{shape, __ldcg(sorting.counters + kTileCount)};
  const bool both = shape.first_fc != shape.last_fc, leader = lane_index() == 0;
  for (JobRing jobs;; ++jobs.count) {
    const u32 n = claim<D>(sorting.counters + kNextItem + shape.first_fc, shape, jobs.count);
    Slot& slot = jobs.slot();
    if (n >= queue.size()) {
      barrier_wait(jobs.done(), jobs.parity() ^ 1);
      if (leader) slot.job.fc = kExit;
      return barrier_arrive(jobs.posted());
    }
    const auto [fc, index, slice] = queue[n];
    const int* progress = sorting.counters + kTileProgress + index;
    Tile tile = bit_cast<Tile>(__ldcg(reinterpret_cast<const int4*>(sorting.tiles + index)));
    if (is_clustered<D>(shape)) {
      const int half = min(round_up(ceil_div(tile.rows, 2), D::kTileStep), tile.rows);
      if (rank_in_cluster() == 1) tile.first_row += half;
      tile.rows = rank_in_cluster() == 1 ? tile.rows - half : half;
    }
    if (both && fc == kFc2) counter_wait(progress, shape.cluster * shape.slices[kFc1]);
    barrier_wait(jobs.done(), jobs.parity() ^ 1);

    // Loaders take four rows at a time, so the last is repeated.
    const bool by_token = fc == kFc1 && !call.input_per_row();
    u32 sources[ceil_div(Stage<D>::kMaxTokens, 32)];
#pragma unroll
    for (int i = 0; i < sizeof sources / 4; ++i) {
      const int row = 32 * i + lane_index(), sorted = tile.first_row + min(row, tile.rows - 1);
      sources[i] = by_token && 32 * i < tile.rows ? __ldcg(sorting.token_of_row + sorted) : sorted;
    }
    const ExpertScales scales = D::expert_scales(call.projection(fc).weights, tile.expert);
    if (leader && fc == kFc1) {
      slot.activation = call.activation.values(tile.expert);
      slot.activation_type = call.activation.type, slot.gate_layout = call.activation.gate_layout;
      if (D::kFp8)
        slot.output = Fp8Rows(call.fc2),
        slot.output_scale = call.fc2.input_scale.load_or(0, tile.expert);
    }
    if (leader) {
      const int end = min(slice + queue.span(fc), shape.slices[fc]);
      slot.job = {fc, tile.expert, tile.first_row, tile.rows, slice, end, scales};
      slot.signal = both && fc == kFc1 ? kTileProgress + index : 0;
      slot.read_once = shape.read_once && tile.alone;
    }
#pragma unroll
    for (int i = 0; i < sizeof sources / 4; ++i) slot.sources[32 * i + lane_index()] = sources[i];
    barrier_arrive(jobs.posted());
    barrier_wait(shared_address(&control().wanted), jobs.count % 2);
  }
}

// Its bounded waits also watch over the consumers, which have none.
MOEKERN_DEVICE void signal(const LayerCall& call) {
  if (lane_index() != 0) return;
  for (JobRing jobs;; ++jobs.count) {
    barrier_wait(jobs.posted(), jobs.parity());
    if (jobs.slot().job.fc == kExit) return;
    const int counter = jobs.slot().signal;
    barrier_arrive(jobs.done());
    barrier_wait(jobs.done(), jobs.parity());
    if (counter) counter_signal(call.sorting.counters + counter);
  }
}

template <class D>
MOEKERN_DEVICE void produce(const LayerCall& call, Ring ring) {
  const int warp = warp_index();
  if (warp < kLoaderWarps) load<D>(call, ring);
  if (warp == kSchedulerWarp) schedule<D>(call, ring.shape);
  if (warp == kSignallerWarp) signal(call);
}

}  // namespace moekern::cuda::MOEKERN_ARCH
