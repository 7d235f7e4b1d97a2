#include "ops/workspace.h"

#include <initializer_list>

#include "cpu/staging.h"

namespace moekern {
namespace {

constexpr i64 kAlignment = 256;
// Each chunk reads the weights again, which a GPU needs far more tokens than a CPU to hide.
constexpr i64 kCudaBudget = 1000 << 20, kCpuBudget = 256 << 20;
// Every block of the GPU's sort reads all ids of a chunk.
constexpr int kMaxChunkRoutes = 1 << 17;

}  // namespace

Workspace::Workspace(const LayerCall& call, i64 tokens, bool cuda, bool holds_x)
    : cuda_(cuda), holds_x_(holds_x) {
  LayerCall scratch = call;
  // The most tokens that fit the budget; nearly every call fits whole.
  const i64 most = lesser<i64>(tokens, kMaxChunkRoutes / greater(call.top_k, 1));
  const i64 budget = cuda ? kCudaBudget : kCpuBudget;
  const auto bytes_for = [&](i64 count) { return lay_out(scratch, count, 0) + kAlignment; };
  i64 capacity = greater<i64>(most, 1);
  if ((bytes_ = bytes_for(capacity)) > budget) {
    i64 too_many = capacity;
    for (capacity = 1; too_many - capacity > 1;) {
      const i64 middle = (capacity + too_many) / 2;
      (bytes_for(middle) <= budget ? capacity : too_many) = middle;
    }
    bytes_ = bytes_for(capacity);
  }
  chunk_tokens_ = tokens > capacity ? ceil_div(tokens, ceil_div(tokens, capacity)) : capacity;
}

void Workspace::assign(LayerCall& call, u8* memory) const {
  lay_out(call, chunk_tokens_, round_up(reinterpret_cast<uintptr_t>(memory), kAlignment));
}

i64 Workspace::lay_out(LayerCall& call, int tokens, uintptr_t base) const {
  uintptr_t end = base;
  const auto take = [&](auto*& pointer, i64 count) {
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(end);
    end += round_up<i64>(count * sizeof *pointer, kAlignment);
  };
  const auto padded = [](const Rows& rows, int columns) {
    return i64(round_up(columns, kRowPadding)) * bytes_of(rows.type);
  };
  const i64 routes = i64(tokens) * call.top_k;
  const bool adapted = call.lora.fc2_a.rows > 0;
  const int tiles = most_tiles(routes, call.experts(), kSmallestTileLimit);
  take(call.sorting.token_of_row, routes);
  if (!cuda_ || adapted) take(call.sorting.route_of_row, routes);
  take(call.sorting.row_of_route, routes);
  take(call.sorting.tiles, tiles);
  take(call.sorting.counters, kTileProgress + tiles);
  take(call.row_scales, routes);
  if (holds_x_) take(call.x.data, call.x.stride[0] * tokens);

  for (Projection* p : {&call.fc1, &call.fc2}) {
    const int columns = p->weights.columns;
    p->input.stride =
        cuda_ ? padded(p->input, columns) : cpu::staged_stride(p->input.type, columns);
    take(p->input.data,
         p->input.stride * (p == &call.fc2 || call.input_per_row() ? routes : tokens));
    p->output.stride = padded(p->output, p->weights.rows);
  }
  // FC1's raw output is dead before FC2 writes.
  const i64 raw_stride = call.fc1.output.stride;
  const i64 raw_rows = call.fused_activation ? 0
                       : cuda_ ? routes
                               : lesser<i64>(routes, cpu::smallest_wave_rows(raw_stride));
  take(call.fc2.output.data, greater(raw_rows * raw_stride, routes * call.fc2.output.stride));
  call.fc1.output.data = call.fc2.output.data;
  if (adapted && !cuda_) take(call.lora.shrunk, routes * call.lora.fc2_a.rows);
  if (adapted && cuda_) {
    take(call.lora.deltas, routes * call.fc2.output.stride);
    take(call.lora.groups, routes);
  }
  return end - base;
}

}  // namespace moekern
