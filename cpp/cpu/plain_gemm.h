// One unit of plain weights times the tokens of one tile. These weights have no scales, so the
// lanes can run along K and the rows are used as they lie in memory.
//
// A token's bits do not depend on its neighbours: each lane sums its columns of a chunk in order,
// the lanes are folded in a fixed tree, and the chunks are added in order.
#pragma once

#include "cpu/operands.h"
#include "cpu/unit.h"

namespace moekern::cpu::MOEKERN_ISA {

constexpr int kStripRows = 4, kStripTokens = kAccumulators / kStripRows;
// Of one token. A group's chunks stay in L1 while the unit's rows stream past them.
constexpr int kChunkBytes = 4096;

// A chunk of some of a unit's rows, times a group of tokens.
struct Chunk {
  const u8* const* weights;
  int rows;  // a multiple of kStripRows
  const u8* const* tokens;
  i64 first_byte;  // of the chunk, in a token's row
  int vectors;
  float* totals;  // [token][kUnitRows]
};

template <class Operand, Element kElement, int kTokens>
__attribute__((noinline)) const u8* multiply_chunk(const Chunk chunk, Pace pace) {
  constexpr int kWeightBytes = kLanes * Operand::kWordColumns * bytes_of(kElement);
  // Side by side, the tokens need one pointer, and stay in L1 whatever their stride was.
  Words tokens[kChunkBytes / sizeof(Words)][kTokens];
  for (int t = 0; t < kTokens; ++t) {
    const u8* from = chunk.tokens[t] + chunk.first_byte;
    for (int i = 0; i < chunk.vectors; ++i) tokens[i][t] = load<Words>(from + i * sizeof(Words));
  }
  for (int first = 0; first < chunk.rows; first += kStripRows) {
    const u8* weights[kStripRows];
    for (int r = 0; r < kStripRows; ++r) weights[r] = chunk.weights[first + r];
    Floats sums[kTokens][kStripRows];
    MOEKERN_UNROLL
    for (int i = 0; i < kTokens * kStripRows; ++i) sums[i / kStripRows][i % kStripRows] = Floats{};
    i64 i = 0;
    do {
      MOEKERN_UNROLL
      for (int r = 0; r < kStripRows; ++r) {
        if (r * kWeightBytes % 64 == 0) pace.step();
        const Words row = Operand::template from_row<kElement>(weights[r] + i * kWeightBytes);
        MOEKERN_UNROLL
        for (int t = 0; t < kTokens; ++t)
          sums[t][r] = Operand::accumulate(row, tokens[i][t], sums[t][r]);
      }
    } while (++i < chunk.vectors);
    MOEKERN_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      float* const total = chunk.totals + t * kUnitRows + first;
      store(total,
            load<FourFloats>(total) + fold_four(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
    }
  }
  return pace.next;
}

// The signature is that of multiply_unit.
template <class Operand, Element kElement>
void multiply_plain_unit(const Unit& unit, const Unit& next, const u8* const* rows, int tokens,
                         UnitSums* totals) {
  constexpr int kBytes = bytes_of(kElement), kVectorColumns = kLanes * Operand::kWordColumns;
  constexpr int kChunkColumns = kChunkBytes / bytes_of(Operand::kType);
  const Matrix& m = unit.matrix;
  const TokenGroups groups(tokens, kStripTokens);
  const int chunk =
      round_up(ceil_div(m.columns, ceil_div(m.columns, kChunkColumns)), kVectorColumns);
  Pace pace{next.codes(), 64 / groups.count};
  memset(totals, 0, tokens * sizeof(UnitSums));

  for (int column = 0; column < m.columns; column += chunk) {
    const int columns = lesser(m.columns - column, chunk);
    const int vectors = ceil_div(columns, kVectorColumns);
    // Rows that are strided or end inside a vector are copied, a strip at a time.
    const bool in_place = columns % kVectorColumns == 0 && m.codes.stride[2] == kBytes;
    const int step = in_place ? kUnitRows : kStripRows;
    for (int first = 0; first < kUnitRows; first += step) {
      alignas(64) u8 gathered[kStripRows][kChunkColumns * kBytes];
      const u8* weights[kUnitRows];
      for (int r = 0; r < step; ++r) {
        weights[r] =
            m.codes.at(unit.expert, lesser(unit.first_row + first + r, m.rows - 1), column);
        if (in_place) continue;
        gather<kBytes>(gathered[r], weights[r], m.codes.stride[2], columns,
                       vectors * kVectorColumns);
        weights[r] = gathered[r];
      }
      for (int group = 0, token = 0; group < groups.count; token += groups.size(group++)) {
        const Chunk piece{weights,      step,
                          rows + token, column * bytes_of(Operand::kType),
                          vectors,      reinterpret_cast<float*>(totals + token) + first};
        with_count<kStripTokens>(groups.size(group), [&](auto count) {
          pace.next = multiply_chunk<Operand, kElement, decltype(count)::value>(piece, pace);
        });
      }
    }
  }
}

}  // namespace moekern::cpu::MOEKERN_ISA
