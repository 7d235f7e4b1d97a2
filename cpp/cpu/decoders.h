// Turns weights of any format into operand words, without their scales.
#pragma once

#include "core/matrix.h"
#include "cpu/operands.h"

namespace moekern::cpu::MOEKERN_ISA {

// A unit is the rows that one thread multiplies at a time. A block is as much of its K as fills a
// third of the L1 cache once decoded.
constexpr int kUnitRows = 64, kUnitPanels = kUnitRows / kPanelRows, kUnitVectors = kUnitRows / kLanes;
constexpr int kPanelVectors = kPanelRows / kLanes, kBlockWords = 64;

template <class Operand>
constexpr int kBlockColumns = kBlockWords * Operand::kWordColumns;

struct Unit {
  const Matrix& matrix;
  int expert, first_row;

  // Panels past the last one repeat it; their results land in the output's padding.
  MOEKERN_INLINE int panel(int index) const {
    return lesser(first_row / kPanelRows + index, matrix.panels() - 1);
  }
};

// Both sources give word(plane, line, byte, vector), with planes counted from the block's start.

template <class Operand>
struct DecodedBlock {
  Words words[kBlockWords][kUnitVectors];

  MOEKERN_INLINE Words& word(int plane, int line, int byte, int vector) {
    return words[plane * 4 * Operand::kQuadWords + word_in_plane<Operand>(line, byte)][vector];
  }
};

template <class Operand, Element kElement>
class PackedBlock {
 public:
  MOEKERN_INLINE PackedBlock(const Unit& unit, int column) {
    for (int i = 0; i < kUnitPanels; ++i) {
      panels_[i] = unit.matrix.codes.at(unit.expert, unit.panel(i), panel_bytes(kElement, column));
    }
  }

  MOEKERN_INLINE Words word(int plane, int line, int byte, int vector) const {
    const u8* slab = panels_[vector / kPanelVectors] + vector % kPanelVectors * sizeof(Words) +
                     u32(plane) / 4 * panel_bytes(kElement, kSlabColumns) + line * kLineBytes;
    const auto bits = [&](Field field) {
      const int index = u32(plane) % 4;
      return load<Words>(slab + field.block_offset(index)) >> (Words{} + field.shift_in_byte(index)) >> 8 * byte;
    };
    if constexpr (field_count(kElement) == 1) {
      return Operand::template from_codes<kElement>(bits(field_of(kElement, 0)));
    } else {
      constexpr Field kHigh = field_of(kElement, 0), kLow = field_of(kElement, 1);
      constexpr u32 kLowMask = kLow.mask() * Operand::kCodeLanes;
      return Operand::template from_codes<kElement>((bits(kHigh) << kHigh.shift_in_code & ~kLowMask) |
                                                    (bits(kLow) & kLowMask));
    }
  }

 private:
  const u8* panels_[kUnitPanels];
};

template <class Operand, Element kElement>
void decode_packed(const Unit& unit, int column, int columns, DecodedBlock<Operand>& block) {
  const PackedBlock<Operand, kElement> packed(unit, column);
  for (int plane = 0; plane * kPlaneColumns < columns; ++plane) {
    MOEKERN_UNROLL
    for (int i = 0; i < 4 * kUnitVectors; ++i) {
      const int line = i / kUnitVectors, vector = i % kUnitVectors;
      Words words[Operand::kQuadWords];
      for (int b = 0; b < Operand::kQuadWords; ++b) words[b] = packed.word(plane, line, b, vector);
      for (int b = 0; b < Operand::kQuadWords; ++b) block.word(plane, line, b, vector) = words[b];
    }
  }
}

// Row-major weights are transposed in squares of kLanes words. Calls pace() after each vector of rows.
template <class Operand, Element kElement, class Pace>
void decode_rows(const Unit& unit, int column, int columns, DecodedBlock<Operand>& block, Pace pace) {
  constexpr int kColumns = kLanes * Operand::kWordColumns, kBytes = bytes_of(kElement);
  const Matrix& m = unit.matrix;
  const i64 row_stride = m.codes.stride[1], column_stride = m.codes.stride[2];
  for (int vector = 0; vector < kUnitVectors; ++vector, pace()) {
    const int row = unit.first_row + vector * kLanes, rows = lesser(m.rows - row, kLanes);
    for (int first = 0; first < round_up(columns, kPlaneColumns); first += kColumns) {
      const u8* from = m.codes.at(unit.expert, row, column + first);
      i64 stride = row_stride;
      alignas(64) u8 gathered[kLanes][kColumns * kBytes];
      if (rows < kLanes || columns - first < kColumns || column_stride != kBytes) {
        memset(gathered, 0, sizeof gathered);
        for (int r = 0; r < rows; ++r) {
          for (int c = 0; c < lesser(columns - first, kColumns); ++c) {
            memcpy(gathered[r] + c * kBytes, from + r * row_stride + c * column_stride, kBytes);
          }
        }
        from = gathered[0], stride = sizeof gathered[0];
      }
      Words square[kLanes];
      MOEKERN_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = Operand::template from_row<kElement>(from + r * stride);
      transpose(square);
      MOEKERN_UNROLL
      for (int i = 0; i < kLanes; ++i) block.words[first / Operand::kWordColumns + i][vector] = square[i];
    }
  }
}

// A segment is the part of a group that lies in one block.
struct BlockScales {
  static constexpr int kMostSegments = kLargestGroup / kSmallestGroup;

  Floats scale[kMostSegments][kUnitVectors], offset[kMostSegments][kUnitVectors];
  int segment_planes;
  bool has_offset;

  MOEKERN_INLINE BlockScales(const Matrix& m, int block_columns)
      : segment_planes(lesser(1 << m.group_shift, block_columns) / kPlaneColumns), has_offset(m.zeros) {
    for (Floats& one : scale[0]) one = splat<Floats>(1);
  }

  MOEKERN_INLINE void load(const Unit& unit, int column, int columns) {
    const Matrix& m = unit.matrix;
    if (!m.scales) return;
    const int first = column >> m.group_shift, segments = ((columns - 1) >> m.group_shift) + 1;
    const auto read = [&](const View& view, auto& to) {
      with_element<Element::BF16, Element::E8M0, Element::E4M3, Element::F32, Element::F16, Element::Int8>(
          view.type, [&](auto tag) {
            constexpr Element kType = decltype(tag)::kValue;
            for (int v = 0; v < kUnitVectors; ++v) {
              const u8* from = view.at(unit.expert, unit.panel(v / kPanelVectors), first) +
                               v % kPanelVectors * kLanes * bytes_of(kType);
              for (int s = 0; s < segments; ++s) {
                to[s][v] = load_values<kType>(from + s * kPanelRows * bytes_of(kType));
              }
            }
          });
    };
    read(m.scales, scale);
    if (!has_offset) return;
    read(m.zeros, offset);
    // Words hold codes less the middle one, and so does a zero point that was read as an Int8.
    const float middle = middle_code(m.element()), shift = middle - middle_code(Element::Int8);
    const bool points = m.zeros.type == Element::Int8;
    for (int s = 0; s < segments; ++s) {
      for (int v = 0; v < kUnitVectors; ++v) {
        Floats& zero = offset[s][v];
        zero = points ? (shift - zero) * scale[s][v] : zero + middle * scale[s][v];
      }
    }
  }
};

}  // namespace moekern::cpu::MOEKERN_ISA
