// The tiled kernel serves every batch that the streaming kernels do not.
#pragma once

#include <cuda.h>

#include "core/layer.h"
#include "cuda/decoder_list.h"
#include "cuda/device.h"

namespace moekern::cuda {

// A block multiplies 256 rows of weights, as two boxes: gate and up, or adjacent rows.
constexpr int kBoxPanels = 8, kBoxRows = kBoxPanels * kPanelRows, kSliceRows = 2 * kBoxRows;
constexpr int kProducerWarps = 4, kConsumerWarps = 8,
              kTiledThreads = 32 * (kProducerWarps + kConsumerWarps);
constexpr int kMaxStages = 10, kControlBytes = 1024;

MOEKERN_INLINE constexpr int stage_columns(Element element) {
  return bits_of(element) == 16 ? 64 : 128;
}
MOEKERN_INLINE constexpr int stage_code_bytes(Element element) {
  return 2 * kBoxPanels * panel_bytes(element, stage_columns(element));
}

// The token widths that a tile can have; each is one more copy of the K loop.
MOEKERN_INLINE constexpr bool has_width(bool hopper, bool all_widths, int width) {
  if (!hopper) return width == 16 || width == 32 || width == 64;
  if (all_widths) return width <= 144 && width % (width <= 48 ? 8 : 16) == 0;
  return width == 8 || (width <= 128 && width % (width <= 48 ? 16 : 32) == 0);
}
// The least width that holds `tokens`, or the greatest of all.
MOEKERN_INLINE constexpr int width_for(bool hopper, bool all_widths, int tokens) {
  int best = 0;
  for (int width = 8; width <= 256 && best < tokens; width += 8) {
    if (has_width(hopper, all_widths, width)) best = width;
  }
  return best;
}

struct TensorMaps {
  CUtensorMap codes, scales, zeros;
};

// One launch, for the projections from `first_fc` to `last_fc`, which share a decoder.
struct TiledShape {
  TensorMaps maps[2];
  int first_fc, last_fc;
  int slices[2];  // of kSliceRows rows each
  int span;       // FC2's slices per queue item, so that a short K pays for its trip to the queue
  bool read_once;
  // Shared memory: control, each stage's codes and tokens, each stage's scales and zeros, tables.
  int stages, stage_bytes;
  int scales_at, scale_stage_bytes, zeros_in_stage;
  int tables_at, table_bytes, shared_bytes;
};

MOEKERN_INLINE bool is_paired(const LayerCall& call, int fc) {
  return fc == kFc1 && call.fused_activation && call.activation.two_ranges();
}

// The most rows that a tile may have.
int tile_limit(const LayerCall& call, int fc, const Device& device);

TiledShape plan_tiled(const LayerCall& call, int first_fc, int last_fc, int limit,
                      const Device& device);

}  // namespace moekern::cuda
