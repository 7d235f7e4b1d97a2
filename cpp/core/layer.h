// One call of the layer, as the ops hand it to a device.
//
// A route is one (token, slot) pair, numbered token * top_k + slot. A row is the place of a route
// in the intermediates: kernels that sort by expert choose it, and for others it is the route.
#pragma once

#include "core/activation.h"
#include "core/adapters.h"
#include "core/matrix.h"
#include "core/scaling.h"

namespace moekern {

// Rows of one expert that a kernel handles together.
struct alignas(16) Tile {
  int expert, first_row, rows;
  int alone;  // whether the expert has no other tile
};

// A matrix in the workspace. Its rows are padded to a multiple of kRowPadding values.
struct Rows {
  u8* data = nullptr;
  i64 stride = 0;
  Element type = Element::F32;

  template <class T = u8>
  MOEKERN_INLINE T* row(i64 index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};
constexpr int kRowPadding = 64;

struct Projection {
  Matrix weights;
  View bias;  // [expert][row of the weights]
  InputRounding rounding;
  View input_scale;  // [expert], static
  Rows input;        // in the type that the GEMM multiplies in
  Rows output;
};

// Indices into Sorting::counters. Those that blocks contend for are a cache line apart, and each
// tile has one from kTileProgress on.
enum Counter { kTileCount = 0, kRowCount = 1, kGroupCount = 2, kNextItem = 32, kTileProgress = 64 };

struct Sorting {
  int* token_of_row = nullptr;
  int* route_of_row = nullptr;  // on a GPU, only with adapters
  int* row_of_route = nullptr;  // -1 where the id is outside the layer
  Tile* tiles = nullptr;
  int* counters = nullptr;
};

constexpr int kFc1 = 0, kFc2 = 1;

struct LayerCall {
  int tokens = 0, top_k = 0;
  View x, topk_weights, topk_indices, out;
  ExpertIds ids;
  Projection fc1, fc2;
  Activation activation;
  bool weight_input = false;
  // The GEMM's epilogue applies the activation, and `fc1.output` is unused.
  bool fused_activation = false;
  LayerAdapters lora;
  Stage stage = Stage::Whole;
  View intermediate;  // [token][slot][column]: what Stage::Fc1 writes and Stage::Fc2 reads
  View out_rows;      // [token]: where in `out` each goes, if not in order
  u32 out_count = 0;
  bool batch_invariant = true;
  int variant = 0;  // of the device's plan; 0 is its rule, and all give the same bits
  Sorting sorting;
  float* row_scales = nullptr;  // what brought each row of an fp16 intermediate into range

  // An index and not a choice, which on the GPU would duplicate every load of a field.
  MOEKERN_INLINE const Projection& projection(int fc) const { return (&fc1)[fc]; }
  MOEKERN_INLINE int experts() const { return fc1.weights.experts; }
  MOEKERN_INLINE int hidden() const { return fc1.weights.columns; }
  MOEKERN_INLINE int inner() const { return fc2.weights.columns; }
  MOEKERN_INLINE int routes() const { return tokens * top_k; }
  MOEKERN_INLINE bool in_fp8() const { return fc2.input.type == Element::E4M3; }
  // A static scale belongs to an expert, so each route needs its own rounding of x.
  MOEKERN_INLINE bool input_per_row() const { return bool(fc1.input_scale); }

  // Whether a GPU can copy x's rows as they lie.
  MOEKERN_INLINE bool reads_x_in_place() const {
    return has_aligned_rows(x, hidden()) && x.stride[0] >= 0 && x.stride[0] <= UINT32_MAX;
  }

  MOEKERN_INLINE int expert_with(u32 id) const { return ids.expert(id, experts()); }
  MOEKERN_INLINE int expert_of(int token, int slot) const {
    return expert_with(topk_indices.as<u32>(token, slot));
  }
  MOEKERN_INLINE int expert_of(int route) const { return expert_of(route / top_k, route % top_k); }
  // Returns -1 for a route that is skipped.
  MOEKERN_INLINE int row_of(int route) const {
    return sorting.row_of_route ? sorting.row_of_route[route] : expert_of(route) < 0 ? -1 : route;
  }
  // Null for a token whose result is not wanted.
  MOEKERN_INLINE u8* out_row(int token) const {
    if (!out_rows) return out.at(token);
    const u32 row = out_rows.as<u32>(token);
    return row < out_count && expert_of(token, 0) >= 0 ? out.at(row) : nullptr;
  }
  MOEKERN_INLINE View intermediate_of(int route) const {
    return {
        intermediate.at(route / top_k, route % top_k), {intermediate.stride[2]}, intermediate.type};
  }
  MOEKERN_INLINE float input_weight(int route) const {
    return weight_input ? topk_weights.load(route / top_k, route % top_k) : 1;
  }
  MOEKERN_INLINE float output_weight(int token, int slot) const {
    return weight_input ? 1 : topk_weights.load(token, slot);
  }
};

// No kernel cuts an expert's rows into tiles under a limit smaller than this.
constexpr int kSmallestTileLimit = 16;

MOEKERN_INLINE int most_tiles(int routes, int experts, int tile_limit) {
  return lesser(routes, experts) + routes / tile_limit;
}

// Cuts `rows` into near-equal tiles, all but the last a multiple of `step`, which divides `limit`.
template <class Emit>
MOEKERN_INLINE void cut_into_tiles(int expert, int first_row, int rows, int limit, int step,
                                   Emit emit) {
  const bool alone = rows <= limit;
  for (int tiles = ceil_div(rows, limit); tiles > 0; --tiles) {
    const int taken = lesser(rows, ceil_div(rows, step * tiles) * step);
    emit(Tile{expert, first_row, taken, alone});
    first_row += taken, rows -= taken;
  }
}

}  // namespace moekern
