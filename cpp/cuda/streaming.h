// The streaming kernels serve a few tokens, where the layer's time is that of reading its weights.
#pragma once

#include <optional>

#include "core/layer.h"
#include "cuda/decoder_list.h"
#include "cuda/device.h"

namespace moekern::cuda {

constexpr int kStreamRoutes = 64;  // every block sorts them by itself
constexpr int kStreamWarps = 16, kStreamDepth = 8;
constexpr int kStreamTileRows = 8;  // the columns of one MMA

// The columns that one pass of the unrolled loop covers.
MOEKERN_INLINE constexpr int granule_columns(Element element) { return bits_of(element) == 16 ? 128 : 256; }

// The start of shared memory. A tile is up to eight routes to one expert.
struct StreamControl {
  u64 barriers[kStreamWarps][kStreamDepth];
  u8 routes[kStreamRoutes][kStreamTileRows];  // of each tile; spare columns repeat the first
  int expert[kStreamRoutes], gain[kStreamRoutes];
  int8_t tile_of_route[kStreamRoutes];  // -1 where the id is outside the layer
  float weight_of_route[kStreamRoutes];
  int tiles;
};

// How one kernel is launched. Each warp has a ring of `depth` chunks, each of 16 rows.
struct StreamShape {
  int blocks, warps, depth, shared_bytes;
  int chunk_columns, chunk_bytes, scales_in_chunk, zeros_in_chunk;
  int input_stride, table_bytes;
  int inputs_at, sums_at, tables_at, rings_at;
  int panels_per_block;  // FC2 only
  int release;
};

struct StreamPlan {
  StreamShape fc1, fc2;
};

// Empty if the call has too many routes, or inputs too large for shared memory.
std::optional<StreamPlan> plan_streaming(const LayerCall& call, const Device& device);

}  // namespace moekern::cuda
