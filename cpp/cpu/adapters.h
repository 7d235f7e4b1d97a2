// Products of an adapter's matrices with one vector.
#pragma once

#include "core/layer.h"
#include "cpu/threads.h"
#include "cpu/unit.h"

namespace moekern::cpu::MOEKERN_ISA {

constexpr int kProductColumns = 1024;  // of x that are widened at a time
constexpr int kShortColumns = 32;

// Rows that are strided or end inside a vector are copied.
template <Element kType, int kRows, int kColumns>
class RowBlock {
 public:
  MOEKERN_INLINE RowBlock(const SmallMatrix& m, int row, int column, int columns, int padded)
      : data(m.values.at(row, column)), stride(m.values.stride[0]) {
    if (row + kRows <= m.rows && columns == padded && m.values.stride[1] == kBytes) return;
    for (int r = 0; r < kRows; ++r) {
      gather<kBytes>(copy_[r], m.values.at(lesser(row + r, m.rows - 1), column), m.values.stride[1],
                     columns, padded);
    }
    data = copy_[0], stride = sizeof copy_[0];
  }

  const u8* data;
  i64 stride;

 private:
  static constexpr int kBytes = bytes_of(kType);
  u8 copy_[kRows][kColumns * kBytes];
};

template <class Vector>
MOEKERN_INLINE void add_to_rows(Vector sums, float* out, int out_step, int rows) {
  constexpr int kRows = sizeof sums / sizeof(float);
  if (rows >= kRows && out_step == 1) return store(out, load<Vector>(out) + sums);
  for (int r = 0; r < lesser(rows, kRows); ++r) out[r * out_step] += sums[r];
}

// With the lanes along the rows.
template <Element kType>
void add_long_rows(const SmallMatrix& m, int column, int columns, const Floats* input, float weight,
                   float* out, int out_step) {
  const int vectors = ceil_div(columns, kLanes);
  for (int row = 0; row < m.rows; row += 4) {
    const RowBlock<kType, 4, kProductColumns> block(m, row, column, columns, vectors * kLanes);
    Floats sums[4] = {};
    for (int v = 0; v < vectors; ++v) {
      MOEKERN_UNROLL
      for (int r = 0; r < 4; ++r) {
        const u8* const from = block.data + r * block.stride + v * kLanes * bytes_of(kType);
        if (r % 2 == v % 2) __builtin_prefetch(from + 4 * block.stride, 0, 2);
        sums[r] = multiply_add(load_values<kType>(from), input[v], sums[r]);
      }
    }
    add_to_rows(fold_four(sums[0], sums[1], sums[2], sums[3]) * weight, out + row * out_step,
                out_step, m.rows - row);
  }
}

// With a row in each lane, since adding up the lanes would cost more than the products.
inline void add_short_bf16_rows(const SmallMatrix& m, const float* input, float weight, float* out,
                                int out_step) {
  const int padded = round_up(m.columns, kLanes);
  for (int row = 0; row < m.rows; row += kLanes) {
    const RowBlock<Element::BF16, kLanes, kShortColumns> block(m, row, 0, m.columns, padded);
    prefetch(block.data + 4 * kLanes * block.stride, 2 * kLanes * padded);
    Floats even = {}, odd = {};
    for (int column = 0; column < padded; column += kLanes) {
      Words pairs[kLanes / 2];
      load_transposed(block.data + 2 * column, block.stride, pairs);
      MOEKERN_UNROLL
      for (int i = 0; i < kLanes / 2; ++i) {
        const float* const two = input + column + 2 * i;
        even = multiply_add(Floats(pairs[i] << 16), splat<Floats>(two[0]), even);
        odd = multiply_add(Floats(pairs[i] & 0xffff0000), splat<Floats>(two[1]), odd);
      }
    }
    add_to_rows((even + odd) * weight, out + row * out_step, out_step, m.rows - row);
  }
}

// Adds `weight` times the product with x to `out`.
inline void add_product(const SmallMatrix& m, const View& x, float weight, float* out,
                        int out_step = 1) {
  Floats input[kProductColumns / kLanes];
  float* const values = reinterpret_cast<float*>(input);
  for (int first = 0; first < m.columns; first += kProductColumns) {
    const int columns = lesser(m.columns - first, kProductColumns);
    input[(columns - 1) / kLanes] = Floats{};
    load_run(x.type, x.at(first), x.stride[0], columns, values);
    if (m.values.type == Element::BF16 && m.columns <= kShortColumns)
      return add_short_bf16_rows(m, values, weight, out, out_step);
    with_plain(m.values.type, [&](auto tag) {
      add_long_rows<decltype(tag)::kValue>(m, first, columns, input, weight, out, out_step);
    });
  }
}

// To FC1's raw output.
inline void add_first_delta(const LayerCall& call, int token, int adapter, int expert, float* raw) {
  float shrunk[2 * kMaxLoraRank] = {};
  add_product(call.lora.fc1_a.at(adapter, expert),
              {call.x.at(token), {call.x.stride[1]}, call.x.type}, 1, shrunk);
  for (int part = 0; part < call.lora.fc1_parts(); ++part) {
    const auto [b, first, step] = call.lora.fc1_part(call.activation, adapter, expert, part);
    add_product(b, {reinterpret_cast<u8*>(shrunk + part * b.columns), {sizeof(float)}}, 1,
                raw + first, step);
  }
}

// To some of FC2's sums for a row.
inline void add_last_delta(const LayerCall& call, int expert, int row, int first, int count,
                           float* sums) {
  const int adapter = call.lora.adapter_of(call.sorting.token_of_row[row]);
  if (adapter < 0) return;
  const SmallMatrix b = call.lora.fc2_b.at(adapter, expert);
  float* const shrunk = call.lora.shrunk + i64(call.sorting.route_of_row[row]) * b.columns;
  add_product(b.slice(first, count), {reinterpret_cast<u8*>(shrunk), {sizeof(float)}}, 1, sums);
}

inline void run_bgmv(const BgmvCall& call) {
  constexpr int kRows = 512;  // of the result at a time
  constexpr i64 kWorthAThread = 1 << 16;
  const Adapters& m = call.matrices;
  const int slots = call.sums ? call.top_k : 1, outputs = call.sums ? 1 : call.top_k,
            parts = ceil_div(m.rows, kRows);
  const i64 work = i64(greater(slots, 1)) * lesser(m.rows, kRows) * m.columns;
  parallel_for(thread_count(), i64(call.tokens) * outputs * parts, ceil_div(kWorthAThread, work),
               [&](Range range) {
                 for (i64 index = range.begin; index < range.end; ++index) {
                   // The part varies slowest, so that its rows of the matrices stay in the cache.
                   const int first = index / (call.tokens * outputs) * kRows,
                             rows = lesser(m.rows - first, kRows);
                   const int token = index / outputs % call.tokens, first_slot = index % outputs;
                   const int adapter = call.adapter_of(token);
                   u8* const to = call.out.at(token, first_slot, first);
                   float totals[kRows] = {};
                   for (int slot = first_slot; adapter >= 0 && slot < first_slot + slots; ++slot) {
                     const int expert = call.expert_of(token, slot);
                     if (expert < 0) continue;
                     add_product(m.at(adapter, expert).slice(first, rows), call.input(token, slot),
                                 call.topk_weights.load_or(1, token, slot), totals);
                   }
                   store_run(call.out.type, to, call.out.stride[2], rows, totals);
                 }
               });
}

}  // namespace moekern::cpu::MOEKERN_ISA
