// The layer on the CPU: sort by expert, stage x, FC1, activate, FC2, combine.
#pragma once

#include "cpu/kernel_list.h"
#include "cpu/rows.h"
#include "cpu/schedule.h"

namespace moekern::cpu::MOEKERN_ISA {

constexpr i64 kCachedOutputBytes = 512 << 10;

// FC1's bias and adapters are left to the activation pass.
inline void store_unit(const LayerCall& call, int fc, const Unit& unit, const Tile& tile,
                       const UnitSums* totals, bool past_caches) {
  const Projection& p = call.projection(fc);
  Run factor, bias = {};
  const int rows = lesser(p.weights.rows - unit.first_row, kUnitRows),
            bytes = bytes_of(p.output.type);
  for (Floats& one : factor.vectors) one = splat<Floats>(1);
  for (int r = 0; p.weights.global_scale && r < rows; ++r) {
    factor.values[r] = p.weights.row_factor(unit.expert, unit.first_row + r);
  }
  if (fc == kFc2 && p.bias) {
    load_run(p.bias.type, p.bias.at(unit.expert, unit.first_row), p.bias.stride[1], rows,
             bias.values);
  }
  for (int t = 0; t < tile.rows; ++t) {
    Run run;
    for (int v = 0; v < kUnitVectors; ++v)
      run.vectors[v] = multiply_add(totals[t][v], factor.vectors[v], bias.vectors[v]);
    if (fc == kFc2 && call.lora.indices)
      add_last_delta(call, unit.expert, tile.first_row + t, unit.first_row, rows, run.values);
    Run narrowed;
    if (bytes < 4) store_run(p.output.type, narrowed.bytes, bytes, kUnitRows, run.values);
    const Run& stored = bytes < 4 ? narrowed : run;
    u8* const to = p.output.row(tile.first_row + t) + unit.first_row * bytes;
    for (int v = 0; v < kUnitVectors * bytes / 4; ++v) {
      u8* const vector = to + v * sizeof(Floats);
      past_caches ? stream(vector, stored.vectors[v]) : store(vector, stored.vectors[v]);
    }
  }
}

inline void project(const LayerCall& call, int fc, Tiles tiles, int threads) {
  const Projection& p = call.projection(fc);
  const bool by_token = fc == kFc1 && !call.input_per_row();
  const UnitKernel multiply = unit_kernel(p.input.type, p.weights.element());
  const Units units(tiles, p.weights);
  // A unit writes a short piece of many rows. Unless those stay cached, fetching them first stalls.
  const bool past_caches = call.routes() * p.output.stride > kCachedOutputBytes;
  const auto unit_at = [&](i64 index) {
    return Unit{p.weights, units.tile(index).expert, units.first_row(index)};
  };
  share_work(threads, units.sharing(), [&](WorkQueue& queue) {
    const u8* rows[kTileTokens];
    UnitSums totals[kTileTokens];
    const Tile* gathered = nullptr;
    for (UnitCursor cursor(queue); cursor.advance();) {
      const Tile& tile = units.tile(cursor.current());
      for (int t = 0; gathered != &tile && t < tile.rows; ++t) {
        const int row = tile.first_row + t;
        rows[t] = p.input.row(by_token ? call.sorting.token_of_row[row] : row);
      }
      gathered = &tile;
      const Unit unit = unit_at(cursor.current());
      memset(totals, 0, tile.rows * sizeof(UnitSums));
      multiply({unit, unit_at(cursor.upcoming()), rows, tile.rows, totals});
      store_unit(call, fc, unit, tile, totals, past_caches);
    }
    if (past_caches) finish_streams();
  });
}

inline void run_layer(const LayerCall& call) {
  const int threads = thread_count();
  const auto for_each = [&](int first, int end, i64 values_each, auto visit) {
    constexpr i64 kWorthAThread = 1 << 14;
    parallel_for(threads, end - first, ceil_div(kWorthAThread, values_each), [&](Range range) {
      for (int i = range.begin; i < range.end; ++i) visit(first + i);
    });
  };
  const auto combine = [&] {
    for_each(0, call.tokens, i64(call.hidden()) * greater(call.top_k, 1),
             [&](int token) { combine_token(call, token); });
  };
  if (call.stage == Stage::Combine) return combine();
  const Tiles tiles = sort_routes(call);

  if (call.stage == Stage::Fc2) {
    for_each(0, call.routes(), call.inner(), [&](int route) { stage_given(call, route); });
    project(call, kFc2, tiles, threads);
    return combine();
  }
  if (call.input_per_row()) {
    for_each(0, tiles.end_row(), call.hidden(), [&](int row) {
      const int route = call.sorting.route_of_row[row];
      stage_input(call, route / call.top_k, call.expert_of(route), row);
    });
  } else {
    for_each(0, call.tokens, call.hidden(), [&](int token) { stage_input(call, token, 0, token); });
  }
  LayerCall shifted = call;
  for (Tiles left = tiles; left.count > 0;) {
    const Tiles wave = take_wave(call, threads, left);
    shifted.fc1.output.data = call.fc1.output.row(-wave.first_row());
    project(shifted, kFc1, wave, threads);
    for_each(wave.first_row(), wave.end_row(), 2 * call.inner(),
             [&](int row) { stage_intermediate(shifted, row); });
  }
  if (call.stage == Stage::Fc1)
    return for_each(0, call.routes(), 1, [&](int route) { clear_skipped(call, route); });
  project(call, kFc2, tiles, threads);
  combine();
}

}  // namespace moekern::cpu::MOEKERN_ISA
