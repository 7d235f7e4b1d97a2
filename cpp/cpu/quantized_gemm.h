// One unit of quantized weights times the tokens of one tile. Weights have a row in each lane and a
// token's word is broadcast, so a group's scales are one vector and no sum crosses lanes.
//
// Every variant sums in one order, so a token's bits do not depend on its neighbours: a segment's
// products are added plane by plane and line by line, and then scaled into the total.
#pragma once

#include "cpu/decoders.h"

namespace moekern::cpu::MOEKERN_ISA {

// Up to here, decoding packed weights in registers beats decoding them to the cache first.
constexpr int kFewTokens = 3;

struct TokenBlock {
  const u8* const* rows;  // staged
  UnitSums* totals;
  int column, planes;
  i64 records_offset;  // of the block's first plane
};

// With few tokens, more vectors of rows keep enough independent sums in flight.
constexpr int vectors_for(int tokens) {
  int vectors = lesser(kUnitVectors, 8);
  while (vectors * tokens > kAccumulators) vectors /= 2;
  return vectors;
}

// kSegmentPlanes is 0 where only the run tells.
template <class Operand, int kTokens, int kVectors, int kSegmentPlanes, class Source>
MOEKERN_INLINE void multiply_strip(Source& source, const BlockScales& scales,
                                   const TokenBlock& block, int first_vector, Pace& pace) {
  constexpr int kPlaneWords = kPlaneColumns / Operand::kWordColumns;
  const i64 first_byte = block.column * bytes_of(Operand::kType),
            records = block.records_offset - first_byte;
  const u8* rows[kTokens];
  for (int t = 0; t < kTokens; ++t) rows[t] = block.rows[t] + first_byte;
  const auto record = [&](int t, i64 plane) -> const PlaneRecord& {
    i64 offset = records + plane * sizeof(PlaneRecord);
    asm("" : "+r"(offset));  // one index for all rows, not a second pointer for each
    return *reinterpret_cast<const PlaneRecord*>(rows[t] + offset);
  };
  UnitSums* const totals = block.totals;
  const int planes = block.planes, segment_planes = scales.segment_planes;

  for (i64 begin = 0, end; begin < planes; begin = end) {
    end = kSegmentPlanes ? begin + kSegmentPlanes : lesser<i64>(begin + segment_planes, planes);
    typename Operand::Sum sums[kTokens * kVectors];
    MOEKERN_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i)
      sums[i] = Operand::start(record(i / kVectors, begin));
    const auto add_plane = [&](i64 plane) __attribute__((always_inline)) {
      MOEKERN_UNROLL
      for (int i = 0; i < kPlaneWords; ++i) {
        const int line = i / Operand::kQuadWords, byte = i % Operand::kQuadWords;
        const i64 word = plane * kPlaneWords + word_in_plane<Operand>(line, byte);
        for (int n = 0; n < Source::kPrefetchesPerWord; ++n) pace.step();
        Words weights[kVectors];
        MOEKERN_UNROLL
        for (int v = 0; v < kVectors; ++v)
          weights[v] = source.word(plane, line, byte, first_vector + v);
        MOEKERN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Words token = Words{} + reinterpret_cast<const u32*>(rows[t])[word];
          MOEKERN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[t * kVectors + v] = Operand::accumulate(weights[v], token, sums[t * kVectors + v]);
          }
        }
      }
    };
    if constexpr (kSegmentPlanes > 0) {
      MOEKERN_UNROLL
      for (int i = 0; i < kSegmentPlanes; ++i) add_plane(begin + i);
    } else {
      i64 plane = begin;
      do add_plane(plane);
      while (++plane < end);
    }

    const int group = begin >> scales.plane_shift;
    Floats scale[kVectors];
    for (int v = 0; v < kVectors; ++v) scale[v] = scales.scale[group][first_vector + v];
    MOEKERN_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const PlaneRecord first = record(t, begin);
      MOEKERN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats& total = totals[t][first_vector + v];
        total = multiply_add(Operand::finish(sums[t * kVectors + v], first), scale[v], total);
      }
    }
    if (!scales.has_offset) continue;
    for (int t = 0; t < kTokens; ++t) {
      float sum = 0;
      for (int p = begin; p < end; ++p) sum += record(t, p).sum;
      for (int v = first_vector; v < first_vector + kVectors; ++v) {
        totals[t][v] = multiply_add(splat<Floats>(sum), scales.offset[group][v], totals[t][v]);
      }
    }
  }
}

template <class Operand, int kTokens, class Source>
__attribute__((noinline)) const u8* multiply_tokens(Source& source, const BlockScales& scales,
                                                    const TokenBlock& block, Pace pace) {
  constexpr int kVectors = vectors_for(kTokens);
  for (int first = 0; first < kUnitVectors; first += kVectors) {
    // Segments of 32 columns are too short for a loop to pay.
    if (Operand::kWordColumns > 1 && scales.segment_planes == 2 && block.planes % 2 == 0) {
      multiply_strip<Operand, kTokens, kVectors, 2>(source, scales, block, first, pace);
    } else {
      multiply_strip<Operand, kTokens, kVectors, 0>(source, scales, block, first, pace);
    }
  }
  return pace.next;
}

template <class Operand, int kMostTokens, class Source>
MOEKERN_INLINE void multiply_group(int tokens, Source& source, const BlockScales& scales,
                                   const TokenBlock& block, Pace& pace) {
  with_count<kMostTokens>(tokens, [&](auto count) {
    pace.next = multiply_tokens<Operand, decltype(count)::value>(source, scales, block, pace);
  });
}

// totals[t] = unit * rows[t], before the rows' factors. `next` is the unit to prefetch.
template <class Operand, Element kElement>
void multiply_unit(const Unit& unit, const Unit& next, const u8* const* rows, int tokens,
                   UnitSums* totals) {
  using Packed = PackedBlock<Operand, kElement>;
  constexpr int kColumns = kBlockColumns<Operand>,
                kBlockBytes = kUnitPanels * panel_bytes(kElement, kColumns);
  const int width = unit.matrix.columns;
  const bool in_registers = is_packed(kElement) && tokens <= kFewTokens;
  const TokenGroups groups(tokens, kGroupTokens);
  const int strips = groups.larger * kUnitVectors / vectors_for(groups.least + 1) +
                     (groups.count - groups.larger) * kUnitVectors / vectors_for(groups.least);
  // Multiplying takes the most time, so it issues as much of the prefetching as it can.
  const int steps = strips * kBlockWords * (in_registers ? Packed::kPrefetchesPerWord : 1);
  const int multiply_stride = lesser(kBlockBytes / steps, 64);
  const int decode_stride = (kBlockBytes - multiply_stride * steps) / (kBlockWords * kUnitVectors);
  const u8* ahead = next.codes();
  Portions scales_ahead = next.portions(next.matrix.scales, ceil_div(width, kColumns));
  Portions zeros_ahead = next.portions(next.matrix.zeros, ceil_div(width, kColumns));

  BlockScales scales(unit.matrix, Operand::kSegmentColumns, Operand::template kUnit<kElement>);
  DecodedBlock<Operand> decoded;
  memset(totals, 0, tokens * sizeof(UnitSums));
  for (int column = 0; column < width; column += kColumns, ahead += kBlockBytes) {
    const int columns = lesser(width - column, kColumns);
    const i64 records =
        records_offset(Operand::kType, width) + column / kPlaneColumns * sizeof(PlaneRecord);
    TokenBlock block{rows, totals, column, ceil_div(columns, kPlaneColumns), records};
    scales_ahead.step(), zeros_ahead.step();
    scales.load(unit, column, columns);
    Pace pace{ahead, multiply_stride};
    if constexpr (!is_packed(kElement)) {
      pace.next =
          decode_rows<Operand, kElement>(unit, column, columns, decoded, {ahead, decode_stride});
    } else if (!in_registers) {
      pace.next =
          decode_packed<Operand, kElement>(unit, column, columns, decoded, {ahead, decode_stride});
    } else {
      const Packed packed(unit, column);
      multiply_group<Operand, kFewTokens>(tokens, packed, scales, block, pace);
      continue;
    }
    for (int group = 0; group < groups.count; ++group) {
      multiply_group<Operand, kGroupTokens>(groups.size(group), decoded, scales, block, pace);
      block.rows += groups.size(group), block.totals += groups.size(group);
    }
  }
}

}  // namespace moekern::cpu::MOEKERN_ISA
