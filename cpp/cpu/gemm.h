// One unit of weights times the tokens of one tile.
//
// Every variant sums in one order, so a token's bits do not depend on its neighbours: a segment's
// products are added from zero, plane by plane and line by line, and then scaled into the total.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/staging.h"

namespace moekern::cpu::MOEKERN_ISA {

constexpr int kGroupTokens = 6;  // tokens that share each load of weights
constexpr int kTileTokens = 20 * kGroupTokens;
// Up to here, decoding packed weights in registers beats decoding them to the cache first.
constexpr int kFewTokens = 3;

using UnitSums = Floats[kUnitVectors];

struct TokenBlock {
  const u8* const* rows;  // staged
  UnitSums* totals;
  int column, planes;
  i64 sums_offset;
};

// With few tokens, more vectors of rows keep enough independent sums in flight.
constexpr int vectors_for(int tokens) {
  int vectors = lesser(kUnitVectors, 8);
  while (vectors * tokens > kAccumulators) vectors /= 2;
  return vectors;
}

template <class Operand, int kTokens, int kVectors, class Source>
MOEKERN_INLINE void multiply_strip(Source& source, const BlockScales& scales, const TokenBlock& block,
                                   int first_vector) {
  constexpr int kPlaneWords = kPlaneColumns / Operand::kWordColumns;
  const u32* tokens[kTokens];
  for (int t = 0; t < kTokens; ++t) {
    tokens[t] = reinterpret_cast<const u32*>(block.rows[t]) + block.column / Operand::kWordColumns;
  }
  for (int plane = 0, segment = 0; plane < block.planes; ++segment) {
    const int begin = plane, end = lesser(plane + scales.segment_planes, block.planes);
    Floats sums[kTokens * kVectors];
    MOEKERN_UNROLL
    for (Floats& sum : sums) sum = Floats{};
    do {
      MOEKERN_UNROLL
      for (int i = 0; i < kPlaneWords; ++i) {
        const int line = i / Operand::kQuadWords, byte = i % Operand::kQuadWords;
        Words weights[kVectors];
        MOEKERN_UNROLL
        for (int v = 0; v < kVectors; ++v) weights[v] = source.word(plane, line, byte, first_vector + v);
        MOEKERN_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const Words token = Words{} + tokens[t][plane * kPlaneWords + word_in_plane<Operand>(line, byte)];
          MOEKERN_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            sums[t * kVectors + v] = Operand::accumulate(weights[v], token, sums[t * kVectors + v]);
          }
        }
      }
    } while (++plane < end);

    MOEKERN_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      const int v = first_vector + i % kVectors;
      Floats& total = block.totals[i / kVectors][v];
      total = multiply_add(sums[i], scales.scale[segment][v], total);
    }
    if (!scales.has_offset) continue;
    for (int t = 0; t < kTokens; ++t) {
      const float* plane_sums = reinterpret_cast<const float*>(block.rows[t] + block.sums_offset);
      float sum = 0;
      for (int p = begin; p < end; ++p) sum += plane_sums[block.column / kPlaneColumns + p];
      for (int v = first_vector; v < first_vector + kVectors; ++v) {
        block.totals[t][v] = multiply_add(splat<Floats>(sum), scales.offset[segment][v], block.totals[t][v]);
      }
    }
  }
}

template <class Operand, int kTokens, class Source>
__attribute__((noinline)) void multiply_tokens(Source& source, const BlockScales& scales, TokenBlock block) {
  constexpr int kVectors = vectors_for(kTokens);
  for (int first = 0; first < kUnitVectors; first += kVectors) {
    multiply_strip<Operand, kTokens, kVectors>(source, scales, block, first);
  }
}

template <class Operand, int kMostTokens, class Source>
MOEKERN_INLINE void multiply_group(int tokens, Source& source, const BlockScales& scales, const TokenBlock& block) {
  if (tokens == kMostTokens) return multiply_tokens<Operand, kMostTokens>(source, scales, block);
  if constexpr (kMostTokens > 1) multiply_group<Operand, kMostTokens - 1>(tokens, source, scales, block);
}

// totals[t] = unit * rows[t], before the rows' factors. `next` is the unit to prefetch, if any.
template <class Operand, Element kElement>
void multiply_unit(const Unit& unit, const Unit* next, const u8* const* rows, int tokens, UnitSums* totals) {
  const int width = unit.matrix.columns, groups = ceil_div(tokens, kGroupTokens);
  const int steps = groups + (is_packed(kElement) ? 0 : kUnitVectors);
  Prefetcher prefetch = next ? Prefetcher(*next, steps * ceil_div(width, kBlockColumns<Operand>)) : Prefetcher();
  BlockScales scales(unit.matrix, kBlockColumns<Operand>);
  DecodedBlock<Operand> decoded;
  memset(totals, 0, tokens * sizeof(UnitSums));

  for (int column = 0; column < width; column += kBlockColumns<Operand>) {
    const int columns = lesser(width - column, kBlockColumns<Operand>);
    TokenBlock block{rows, totals, column, ceil_div(columns, kPlaneColumns), staged_sums_offset(Operand::kType, width)};
    scales.load(unit, column, columns);
    if constexpr (!is_packed(kElement)) {
      decode_rows<Operand, kElement>(unit, column, columns, decoded, [&] { prefetch(); });
    } else if (tokens > kFewTokens) {
      decode_packed<Operand, kElement>(unit, column, columns, decoded);
    } else {
      prefetch();
      const PackedBlock<Operand, kElement> packed(unit, column);
      multiply_group<Operand, kFewTokens>(tokens, packed, scales, block);
      continue;
    }
    // Near-equal groups, since a group of one or two cannot fill the pipelines.
    const int least = tokens / groups, larger = tokens % groups;
    for (int group = 0; group < groups; ++group) {
      const int count = least + (group < larger);
      prefetch();
      multiply_group<Operand, kGroupTokens>(count, decoded, scales, block);
      block.rows += count, block.totals += count;
    }
  }
}

using UnitKernel = void (*)(const Unit&, const Unit*, const u8* const*, int, UnitSums*);

template <class Operand, Element... kPlainElements>
UnitKernel unit_kernel(Element weights) {
  UnitKernel kernel = nullptr;
  const auto choose = [&](auto tag) { kernel = multiply_unit<Operand, decltype(tag)::kValue>; };
  with_quantized(weights, choose);
  with_element<kPlainElements...>(weights, choose);
  return kernel;
}

inline UnitKernel unit_kernel([[maybe_unused]] Element operand, Element weights) {
#ifdef MOEKERN_BF16_DOT
  if (operand == Element::BF16) return unit_kernel<Bfloat16Operand, Element::BF16>(weights);
#endif
  return unit_kernel<Float32Operand, Element::F32, Element::F16, Element::BF16>(weights);
}

}  // namespace moekern::cpu::MOEKERN_ISA
