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
constexpr int kMaxStages = 10, kControlBytes = 4096, kWidestTile = 176;
// To round the intermediate to FP8, the epilogue lays out this many tokens at a time in bf16.
constexpr int kStagedTokens = 32, kStagedRowBytes = 2 * kSliceRows + 16;

MOEKERN_INLINE constexpr int stage_columns(Element element) {
  return bits_of(element) == 16 ? 64 : 128;
}
MOEKERN_INLINE constexpr int stage_code_bytes(Element element) {
  return 2 * kBoxPanels * panel_bytes(element, stage_columns(element));
}

// The token widths that a tile can have; each is one more copy of the K loop.
MOEKERN_INLINE constexpr bool has_width(bool hopper, int widest, int width) {
  if (!hopper) return width == 16 || width == 32 || width == 64;
  const int step = (width <= 48 ? 8 : 16) * (widest == kFewWidths ? 2 : 1);
  return width == 8 || (width <= widest && width % step == 0);
}
// The least width that holds `tokens`, or the greatest of all.
MOEKERN_INLINE constexpr int width_for(bool hopper, int widest, int tokens) {
  int best = 0;
  for (int width = 8; width <= kWidestTile && best < tokens; width += 8) {
    if (has_width(hopper, widest, width)) best = width;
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
  int band[2];    // tiles that take their slices in step

  int scale_panels[2];  // in a box
  bool read_once;       // whether L2 may drop the weights of an expert that has one tile
  int cluster;
  // Shared memory: control; each stage's codes and tokens; each stage's scales, zeros and token
  // scales; and each warp's table of scales, or the epilogue's rows.
  int stages, stage_bytes;
  int scales_at, scale_stage_bytes, zeros_in_stage, token_scales_in_stage;
  int tables_at, table_bytes, shared_bytes;
};

MOEKERN_INLINE bool is_paired(const LayerCall& call, int fc) {
  return fc == kFc1 && call.fused_activation && call.activation.two_ranges();
}

// A warpgroup of wide_fp8.cu takes this many tokens. Narrower tiles go the usual way.
constexpr int kWideFp8Step = 64, kWideFp8Limit = 2 * kWideFp8Step;
bool uses_wide_fp8(const LayerCall& call);

// The most rows of a tile that one block takes.
int tile_limit(const LayerCall& call, int fc, const Device& device);

// Wide tiles of 16-bit weights take most of L2's bandwidth. Two blocks then share a tile of twice
// the limit, and each fetches half of the weights for both.
int cluster_size(const LayerCall& call, int limit, const Device& device);

TiledShape plan_tiled(const LayerCall& call, int first_fc, int last_fc, int limit, int cluster,
                      const Device& device);

}  // namespace moekern::cuda
