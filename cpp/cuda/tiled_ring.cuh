// What the tiled kernel's warps share: a ring of jobs, and a ring of stages.
#pragma once

#include "cuda/arch.h"
#include "cuda/decoder.cuh"
#include "cuda/fp8_input.cuh"
#include "cuda/tiled.h"

namespace moekern::cuda::MOEKERN_ARCH {

constexpr int kLoaderWarps = 2, kSchedulerWarp = 2, kSignallerWarp = 3;
constexpr int kSlots = 4, kMailboxes = 2 * kSlots, kExit = -1;
// Row-major weights lie as four ranges of atoms, one for each of a consumer thread's rows.
constexpr int kRowRangeBytes = kSliceRows / 4 * kAtomRowBytes;

template <class D>
struct Stage {
  static constexpr int kColumns = stage_columns(D::kElement),
                       kCodeBytes = stage_code_bytes(D::kElement);
  static constexpr int kPanelBytes = panel_bytes(D::kElement, kColumns);
  // Eight tokens have an atom for every 128 of these bytes.
  static constexpr int kTokenBytes = bytes_of(D::kOperand) * kColumns,
                       kGroupBytes = 8 * kTokenBytes;
  static constexpr int kMaxTokens = width_for(kHopper, D::kWidest, kWidestTile);
};

// Adjacent slices of one projection for one tile.
struct Job {
  int fc, expert, first_row, rows, first_slice, end_slice;
  ExpertScales scales;
};

struct Slot {
  Job job;
  int signal;  // the counter to raise once the result is stored, or 0
  int read_once;
  // For the epilogue's subroutines, which have few registers to spare for arguments.
  ActivationType activation_type;
  GateLayout gate_layout;
  ActivationValues activation;
  Fp8Rows output;
  float output_scale;                                  // FC2's static input scale, or 0
  alignas(16) u32 sources[round_up(kWidestTile, 64)];  // the input's row for each of the tile's
};

struct Control {
  u64 full[kMaxStages], empty[kMaxStages];
  u64 posted[kSlots], done[kSlots], wanted;
  // The items that a cluster's first block claims for its second, which may be kSlots + 1 behind.
  u64 mailed[kMailboxes];
  u32 mail[kMailboxes];
  Slot slots[kSlots];
};
static_assert(sizeof(Control) <= kControlBytes);

extern __shared__ __align__(1024) u8 shared[];

MOEKERN_DEVICE Control& control() { return *reinterpret_cast<Control*>(shared); }

struct JobRing {
  u32 count = 0;

  MOEKERN_DEVICE Slot& slot() const { return control().slots[count % kSlots]; }
  MOEKERN_DEVICE u32 posted() const { return shared_address(control().posted + count % kSlots); }
  MOEKERN_DEVICE u32 done() const { return shared_address(control().done + count % kSlots); }
  MOEKERN_DEVICE int parity() const { return count / kSlots % 2; }
};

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
  MOEKERN_DEVICE u32 token_scales() const { return scales() + shape.token_scales_in_stage; }
  MOEKERN_DEVICE void advance() {
    if (++stage == shape.stages) stage = 0, parity ^= 1;
  }
};

template <class D>
MOEKERN_DEVICE bool is_clustered(const TiledShape& shape) {
  return kHopper && !D::kPacked && shape.cluster > 1;
}
MOEKERN_DEVICE int rank_in_cluster() { return blockIdx.x % 2; }

MOEKERN_DEVICE void init_barriers(const TiledShape& shape) {
  Control& c = control();
  const int i = threadIdx.x;
  if (i >= kMaxStages) return;
  barrier_init(shared_address(c.full + i), 33 * kLoaderWarps);
  barrier_init(shared_address(c.empty + i), 32 * kConsumerWarps * shape.cluster);
  if (i < kMailboxes) barrier_init(shared_address(c.mailed + i), 1);
  if (i < kSlots) {
    barrier_init(shared_address(c.posted + i), 32);
    barrier_init(shared_address(c.done + i), kConsumerWarps + 1);
  }
  if (i == 0) barrier_init(shared_address(&c.wanted), 1);
  if constexpr (kHopper) fence_async_proxy();
}

// Left alone, the warpgroups fall into step, and the tensor cores idle while both wait for their
// sums. So they take turns to start.
struct Turns {
  static constexpr int kFirstBarrier = 2;
  int own = warp_index() / 4 - kProducerWarps / 4;

  MOEKERN_DEVICE Turns() {
    if (kHopper && own == 1) pass();
  }
  MOEKERN_DEVICE void take() const { sync_warps(kFirstBarrier + own, kConsumerWarps); }
  MOEKERN_DEVICE void pass() const { release_warps(kFirstBarrier + 1 - own, kConsumerWarps); }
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

MOEKERN_DEVICE int consumer_warp() { return thread_index() / 32 - kProducerWarps; }

// A slice's rows make 64 quads, and a quad's two pairs meet in one thread. They are gate and up, or
// else adjacent, for wider stores. This is the first row of a pair, within the slice.
MOEKERN_DEVICE int row_in_slice(bool paired, int quad, int pair) {
  return paired ? kBoxRows * pair + 2 * quad : 4 * quad + 2 * pair;
}
// With the weights in registers, lanes 4g to 4g + 3 of a warp have one quad.
MOEKERN_DEVICE int own_quad(int g) { return 8 * consumer_warp() + g; }
MOEKERN_DEVICE int pair_row(bool paired, int pair, int g) {
  return row_in_slice(paired, own_quad(g), pair);
}

// Element 4j + 2r + c of a pair's sums is its row r, and the thread's token 8j + c.
template <class D>
using Sums = float[2][Stage<D>::kMaxTokens / 2];

}  // namespace moekern::cuda::MOEKERN_ARCH
