// The passes around the GEMMs, each over one row.
#pragma once

#include "cpu/adapters.h"
#include "cpu/operands.h"
#include "cpu/prefetch.h"

namespace moekern::cpu::MOEKERN_ISA {

constexpr int kRunColumns = kLargestGroup, kRunVectors = kRunColumns / kLanes;

union Run {
  Floats vectors[kRunVectors];
  float values[kRunColumns];
  u8 bytes[sizeof values];
};

inline void read_run(Element type, const u8* from, i64 stride, int count, Run& run) {
  if (count == kRunColumns && stride == bytes_of(type)) {
    return with_plain(type, [&](auto tag) {
      for (int v = 0; v < kRunVectors; ++v) {
        run.vectors[v] = load_values<decltype(tag)::kValue>(from + v * kLanes * stride);
      }
    });
  }
  run = {};
  load_run(type, from, stride, count, run.values);
}

MOEKERN_INLINE void add_run(Run& sum, Element type, const u8* from, i64 stride, int count,
                            float weight) {
  Run term;
  read_run(type, from, stride, count, term);
  for (int v = 0; v < kRunVectors; ++v)
    sum.vectors[v] = multiply_add(splat<Floats>(weight), term.vectors[v], sum.vectors[v]);
}

#ifdef MOEKERN_INT8_DOT
// Writes one group of int8 values, in the order of the weights' columns, and its planes' records.
inline void stage_bytes(const Matrix& weights, const float* values, float scale, u8* to,
                        PlaneRecord* records) {
  constexpr int kPlanes = kSegmentColumns / kPlaneColumns;
  const __m128i order = is_packed(weights.element())
                            ? _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15)
                            : _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  alignas(16) u8 codes[kSegmentColumns];
  for (int i = 0; i < kSegmentColumns; ++i) codes[i] = scaled_code<Element::Int8>(values[i], scale);
  const int zero = Int8Operand::zero_of(weights.element());
  const bool one_segment = 1 << weights.group_shift > kPlaneColumns;
  int low = 0, high = 0;  // sums over the low and the high two bytes of the words
  for (int plane = kPlanes - 1; plane >= 0; --plane) {
    const __m128i biased = _mm_shuffle_epi8(load<__m128i>(codes + plane * kPlaneColumns), order);
    store(to + plane * kPlaneColumns, biased ^ _mm_set1_epi8(-128));
    const auto sum_of = [&](u32 mask) {
      const __m128i halves = _mm_sad_epu8(biased & _mm_set1_epi32(mask), __m128i{});
      return int(halves[0] + halves[1]) - 8 * middle_code(Element::Int8);
    };
    const int own_low = sum_of(0xffff), own_high = sum_of(0xffff0000);
    low = one_segment * low + own_low, high = one_segment * high + own_high;
    records[plane] = {(own_low + own_high) * scale, byte_dot_start(-zero * low, -zero * high),
                      scale};
  }
}
#endif

// Writes a row of a projection's input. produce(column, count, run) gives its values.
template <class Produce>
void stage_row(const Projection& to, int expert, int row, Produce produce) {
  const int width = to.weights.columns;
  const Element type = to.input.type;
  const auto for_each_run = [&](auto visit) {
    for (int column = 0; column < width; column += kRunColumns) {
      Run run;
      const int count = lesser(width - column, kRunColumns);
      produce(column, count, run);
      for (int i = count; i < kRunColumns; ++i) run.values[i] = 0;
      visit(column, round_up(count, kRowPadding), run);
    }
  };

  const InputRounding rounding = to.rounding;
  float outer = to.input_scale.load_or(0, expert);
  if (rounding.needs_row_peak() && !to.input_scale) {
    u32 peak = 0;
    for_each_run([&](int, int count, const Run& run) {
      peak = greater(peak, bit_cast<u32>(peak_of(run.values, count)));
    });
    outer = global_scale_for(traits(rounding.format), bit_cast<float>(peak));
  }
  u8* const staged = to.input.row(row);
  for_each_run([&](int column, int count, Run& run) {
    u8* values = staged + column * bytes_of(type);
    PlaneRecord* records = reinterpret_cast<PlaneRecord*>(staged + records_offset(type, width)) +
                           column / kPlaneColumns;
    for (int first = 0; rounding && first < count; first += rounding.group()) {
      float* group = run.values + first;
      const float scale = rounding.scale(peak_of(group, rounding.group()), outer);
#ifdef MOEKERN_INT8_DOT
      if (type == Element::Int8) {
        stage_bytes(to.weights, group, scale, values + first, records + first / kPlaneColumns);
        continue;
      }
#endif
      rounding.round(group, rounding.group(), scale);
    }
    if (type == Element::Int8) return;
    store_run(type, values, bytes_of(type), count, run.values);
    if (!to.weights.zeros) return;
    load_run(type, values, bytes_of(type), count, run.values);  // the sums are of what was stored
    for (int first = 0; first < count; first += kPlaneColumns) {
      float sum = 0;
      for (int i = 0; i < kPlaneColumns; ++i) sum += run.values[first + i];
      records[first / kPlaneColumns].sum = sum;
    }
  });
}

inline void stage_input(const LayerCall& call, int token, int expert, int row) {
  stage_row(call.fc1, expert, row, [&](int column, int count, Run& run) {
    read_run(call.x.type, call.x.at(token, column), call.x.stride[1], count, run);
  });
}

inline void stage_values(const LayerCall& call, int expert, int row, const View& values) {
  stage_row(call.fc2, expert, row, [&](int column, int count, Run& run) {
    read_run(values.type, values.at(column), values.stride[0], count, run);
  });
}

inline void stage_given(const LayerCall& call, int route) {
  const int row = call.row_of(route);
  if (row >= 0) stage_values(call, call.expert_of(route), row, call.intermediate_of(route));
}

inline void clear_skipped(const LayerCall& call, int route) {
  const View to = call.intermediate_of(route);
  for (int i = 0; call.row_of(route) < 0 && i < call.inner(); ++i) store_code(to.type, to.at(i), 0);
}

// From FC1's raw output to FC2's input, or to the caller.
inline void stage_intermediate(const LayerCall& call, int row) {
  const int route = call.sorting.route_of_row[row], expert = call.expert_of(route),
            inner = call.inner();
  const Activation& activation = call.activation;
  const ActivationValues values = activation.values(expert);
  const float weight = call.input_weight(route);
  const View& bias = call.fc1.bias;
  const int step = activation.column_step();
  const auto read = [&](int first, int count, Run& run) {
    const u8* from = call.fc1.output.row(row) + first * sizeof(float);
    prefetch(from + call.fc1.output.stride, count * step * sizeof(float));
    read_run(Element::F32, from, step * sizeof(float), count, run);
    for (Floats& vector : run.vectors) vector *= weight;
    if (!bias) return;
    Run added;
    read_run(bias.type, bias.at(expert, first), step * bias.stride[1], count, added);
    for (int v = 0; v < kRunVectors; ++v) run.vectors[v] += added.vectors[v];
  };
  const auto produce = [&](int column, int count, Run& gate) {
    Run up;
    read(activation.gate_row(column, inner), count, gate);
    if (activation.gated()) read(activation.up_row(column, inner), count, up);
    activate(activation.type, gate.vectors, activation.gated() ? up.vectors : gate.vectors, values);
  };
  const int token = route / call.top_k, adapter = call.lora.adapter_of(token);
  if (adapter < 0 && call.stage == Stage::Whole) return stage_row(call.fc2, expert, row, produce);

  // An adapter needs the intermediate as it is, so that takes the place of the gate.
  float* const raw = call.fc1.output.row<float>(row);
  const View in_place = activation.gates_in(raw, inner);
  const View to = adapter < 0 ? call.intermediate_of(route) : in_place;
  if (adapter >= 0) add_first_delta(call, token, adapter, expert, raw);
  for (int column = 0; column < inner; column += kRunColumns) {
    Run run;
    const int count = lesser(inner - column, kRunColumns);
    produce(column, count, run);
    store_run(to.type, to.at(column), to.stride[0], count, run.values);
  }
  if (adapter < 0) return;
  stage_values(call, expert, row, in_place);
  float* const shrunk = call.lora.shrunk + i64(route) * call.lora.fc2_a.rows;
  memset(shrunk, 0, call.lora.fc2_a.rows * sizeof(float));
  add_product(call.lora.fc2_a.at(adapter, expert), in_place, 1, shrunk);
}

// Adds a token's experts in the order of their slots.
inline void combine_token(const LayerCall& call, int token) {
  const Rows& y = call.fc2.output;
  u8* const out = call.out_row(token);
  for (int column = 0; out && column < call.hidden(); column += kRunColumns) {
    const int count = lesser(call.hidden() - column, kRunColumns), bytes = bytes_of(y.type);
    Run sum = {};
    for (int slot = 0; slot < call.top_k; ++slot) {
      const int row = call.row_of(token * call.top_k + slot);
      if (row < 0) continue;
      if (token + 1 < call.tokens) {
        const int next = call.row_of((token + 1) * call.top_k + slot);
        prefetch(y.row(next) + column * bytes, count * bytes);
      }
      add_run(sum, y.type, y.row(row) + column * bytes, bytes, count,
              call.output_weight(token, slot));
    }
    store_run(call.out.type, out + column * call.out.stride[1], call.out.stride[1], count,
              sum.values);
  }
}

}  // namespace moekern::cpu::MOEKERN_ISA
