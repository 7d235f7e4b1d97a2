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

struct Strip {
  const u8* weights[kStripRows];
  const u8* const* tokens;
  i64 first_byte;  // of the chunk, in a token's row
  int vectors;
  float* totals;  // [token][kUnitRows]
};

template <class Operand, Element kElement, int kTokens>
__attribute__((noinline)) const u8* multiply_plain_strip(const Strip& strip, Pace pace) {
  constexpr int kWeightBytes = kLanes * Operand::kWordColumns * bytes_of(kElement);
  const u8 *weights[kStripRows], *tokens[kTokens];
  for (int r = 0; r < kStripRows; ++r) weights[r] = strip.weights[r];
  for (int t = 0; t < kTokens; ++t) tokens[t] = strip.tokens[t] + strip.first_byte;
  Floats sums[kTokens][kStripRows];
  MOEKERN_UNROLL
  for (int i = 0; i < kTokens * kStripRows; ++i) sums[i / kStripRows][i % kStripRows] = Floats{};
  i64 i = 0;
  do {
    Words words[kTokens];
    MOEKERN_UNROLL
    for (int t = 0; t < kTokens; ++t) words[t] = load<Words>(tokens[t] + i * sizeof(Words));
    MOEKERN_UNROLL
    for (int r = 0; r < kStripRows; ++r) {
      if (r * kWeightBytes % 64 == 0) pace.step();
      const Words row = Operand::template from_row<kElement>(weights[r] + i * kWeightBytes);
      MOEKERN_UNROLL
      for (int t = 0; t < kTokens; ++t) sums[t][r] = Operand::accumulate(row, words[t], sums[t][r]);
    }
  } while (++i < strip.vectors);
  float* const totals = strip.totals;
  MOEKERN_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const FourFloats folded = fold_four(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    store(totals + t * kUnitRows, load<FourFloats>(totals + t * kUnitRows) + folded);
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
    const bool in_place = columns % kVectorColumns == 0 && m.codes.stride[2] == kBytes;
    for (int group = 0, token = 0; group < groups.count; token += groups.size(group++)) {
      Strip strip{
          {}, rows + token, column * bytes_of(Operand::kType), ceil_div(columns, kVectorColumns)};
      for (int first = 0; first < kUnitRows; first += kStripRows) {
        alignas(64) u8 gathered[kStripRows][kChunkColumns * kBytes];
        for (int r = 0; r < kStripRows; ++r) {
          const u8* row =
              m.codes.at(unit.expert, lesser(unit.first_row + first + r, m.rows - 1), column);
          if (!in_place)
            gather<kBytes>(gathered[r], row, m.codes.stride[2], columns,
                           strip.vectors * kVectorColumns);
          strip.weights[r] = in_place ? row : gathered[r];
        }
        strip.totals = reinterpret_cast<float*>(totals + token) + first;
        with_count<kStripTokens>(groups.size(group), [&](auto count) {
          pace.next = multiply_plain_strip<Operand, kElement, decltype(count)::value>(strip, pace);
        });
      }
    }
  }
}

}  // namespace moekern::cpu::MOEKERN_ISA
