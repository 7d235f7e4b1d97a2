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

// In FP8 every input row is a column of one wgmma, whose four warps keep in step.
constexpr int kFp8StreamRoutes = 16, kFp8StreamWarps = 12;

// The columns that one pass of the unrolled loop covers.
MOEKERN_INLINE constexpr int granule_columns(Element element) {
  return bits_of(element) == 16 ? 128 : 256;
}

// The start of shared memory. A tile is up to eight routes to one expert.
struct StreamControl {
  u64 barriers[kStreamWarps][kStreamDepth];
  u8 routes[kStreamRoutes][kStreamTileRows];  // of each tile; spare columns repeat the first
  int expert[kStreamRoutes];
  ExpertScales scales[kStreamRoutes];
  int8_t tile_of_route[kStreamRoutes];  // -1 where the id is outside the layer
  float weight_of_route[kStreamRoutes];
  int tiles;
};

// Division by a multiplication, for operands whose product is under 2^31. At one token the
// instructions before the first load are a fifth of the layer's time.
struct Divisor {
  int value;
  u32 multiplier;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), multiplier(ceil_div(1u << 31, divisor)) {}
  MOEKERN_INLINE int quotient(int n) const { return u64(2 * u32(n)) * multiplier >> 32; }
};

// A panel's sums over 128 columns of one input in FP8, and what scales them.
struct KeptGroup {
  float2 pairs[kPanelRows / 2];
  float scale;
};

struct ChunkBytes {
  int codes, scales, zeros;
};

// How one kernel is launched. Each warp has a ring of `depth` chunks, each of 16 rows.
struct StreamShape {
  Divisor blocks, top_k;
  Divisor tasks_per_tile;  // of FC2, within a block
  int warps, depth, shared_bytes;
  // The warps that take tasks. If K is split, that many more take each further part.
  Divisor takers;
  int parts, part_columns;
  ChunkBytes whole_chunk, last_chunk;  // the last of a panel
  int chunk_columns, chunk_bytes, scales_in_chunk, zeros_in_chunk;
  int input_stride, table_bytes;
  int inputs_at, sums_at, tables_at, rings_at;
  // In FP8: the inputs' codes, [16 columns][row], and scales, [group][kFp8StreamRoutes]. There each
  // part of an input is a row, so that warps on different parts can share a wgmma.
  int input_rows, code_rows, codes_at, input_scales_at;
  Divisor groups, part_groups;  // in an input, and in a part of it
  int kept_at;                  // [taker][group], if K is split
};

struct StreamPlan {
  StreamShape fc1, fc2;
};

// Empty if the call has too many routes, or inputs too large for shared memory.
std::optional<StreamPlan> plan_streaming(const LayerCall& call, const Device& device);

}  // namespace moekern::cuda
