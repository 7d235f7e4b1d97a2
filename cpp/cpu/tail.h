// The fused tail for one token, on one rank.
#pragma once

#include "core/tail.h"
#include "cpu/rows.h"

namespace moekern::cpu::MOEKERN_ISA {

// Leaves the last step's result in `row`.
inline void run_tail(const TailCall& call, int token, Run* row) {
  const auto for_each_run = [&](auto visit) {
    for (int column = 0; column < call.columns; column += kRunColumns)
      visit(row[column / kRunColumns], column, lesser(call.columns - column, kRunColumns));
  };
  const auto round_into = [&](const View& out, Run& run, int column, int count) {
    const int bytes = bytes_of(call.type);
    Run narrowed;
    store_run(call.type, narrowed.bytes, bytes, kRunColumns, run.values);
    read_run(call.type, narrowed.bytes, bytes, kRunColumns, run);
    if (out && out.stride[1] == bytes) memcpy(out.at(token, column), narrowed.bytes, count * bytes);
    if (out && out.stride[1] != bytes)
      store_run(out.type, out.at(token, column), out.stride[1], count, run.values);
  };

  Floats squares = {};
  for_each_run([&](Run& run, int column, int count) {
    for (Floats& vector : run.vectors) vector = splat<Floats>(-0.f);
    for (int term = 0; term < call.terms; ++term) {
      if (call.has_term(token, term))
        add_run(run, call.x.type, call.x.at(token, term, column), call.x.stride[2], count,
                call.weights.load_or(1, token, term));
    }
    if (const View& s = call.shared)
      add_run(run, s.type, s.at(token, column), s.stride[1], count, 1);
    for (int i = count; i < kRunColumns; ++i) run.values[i] = 0;
    round_into(call.total_out, run, column, count);
    if (const View& r = call.residual) {
      add_run(run, r.type, r.at(token, column), r.stride[1], count, 1);
      round_into(call.residual_out, run, column, count);
    }
    for (const Floats& vector : run.vectors) squares = multiply_add(vector, vector, squares);
  });
  if (!call.gamma) return;
  const auto sum_of_squares = [&] {
    float sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += squares[lane];
    return sum;
  };
  const float factor = call.inverse_rms(sum_of_squares(), [&](float scale) {
    squares = Floats{};
    for_each_run([&](Run& run, int, int) {
      for (Floats& v : run.vectors) v *= scale, squares = multiply_add(v, v, squares);
    });
    return sum_of_squares();
  });
  for_each_run([&](Run& run, int column, int count) {
    Run gamma;
    read_run(call.gamma.type, call.gamma.at(0, column), call.gamma.stride[1], count, gamma);
    for (int v = 0; v < kRunVectors; ++v)
      run.vectors[v] = run.vectors[v] * factor * (gamma.vectors[v] + call.gamma_offset);
    round_into(call.norm_out, run, column, count);
  });
}

}  // namespace moekern::cpu::MOEKERN_ISA
