// Conversions between weight representations. A job is a grid of independent cells, so the same
// code runs on CPU threads and on CUDA threads.
#pragma once

#include "core/code_matrix.h"
#include "core/integer_search.h"
#include "core/scaling.h"

namespace moekern {

struct Grid {
  int batches, rows, columns;

  MOEKERN_INLINE i64 size() const { return i64(batches) * rows * columns; }
};

// A maximum does not depend on the order of its terms, so this atomic keeps results reproducible.
MOEKERN_INLINE void raise_peak(u32& peak, u32 bits) {
#ifdef __CUDA_ARCH__
  if (*static_cast<volatile u32*>(&peak) < bits) atomicMax(&peak, bits);
#else
  u32 seen = __atomic_load_n(&peak, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(&peak, &seen, bits, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
#endif
}

// Pads the run to a multiple of kSmallestGroup.
MOEKERN_OUTLINED_ON_GPU void read_padded(const View& values, const u8* from, int count,
                                         float* run) {
  load_run(values.type, from, values.stride[2], count, run);
  for (int i = count; i % kSmallestGroup; ++i) run[i] = run[0];
}

// Calls visit(values, count, first column) for a range of a row, in short runs.
template <class Visit>
MOEKERN_INLINE void for_each_run(const View& values, int batch, int row, int begin, int end,
                                 Visit visit) {
  for (int column = begin; column < end; column += kLargestGroup) {
    float run[kLargestGroup];
    const int count = lesser(end - column, kLargestGroup);
    read_padded(values, values.at(batch, row, column), count, run);
    visit(run, count, column);
  }
}

// Copies a view of whole bytes, or clears one if there is nothing to copy.
struct FillJob {
  Grid grid;
  View to, from;

  MOEKERN_INLINE void operator()(int i, int j, int k) const {
    store_code(to.type, to.at(i, j, k), from ? code_of(Element::F32, from.load(i, j, k)) : 0);
  }
};

// The largest magnitudes of blocks that span rows. `peaks` starts as zeros.
struct PeakJob {
  Grid grid;  // [batch][row][run of kLargestGroup columns]
  View values, peaks;
  int columns, block_rows;

  MOEKERN_INLINE void operator()(int batch, int row, int run) const {
    const int begin = run * kLargestGroup, end = lesser(begin + kLargestGroup, columns);
    for_each_run(values, batch, row, begin, end, [&](const float* run_values, int count, int) {
      raise_peak(peaks.as<u32>(batch, row / block_rows, run),
                 bit_cast<u32>(peak_of(run_values, count)));
    });
  }
};

// Turns those peaks into scales, in place.
struct PeakToScaleJob {
  Grid grid;
  View peaks;
  Format format;

  MOEKERN_INLINE void operator()(int i, int j, int k) const {
    float& peak = peaks.as<float>(i, j, k);
    const FormatTraits f = traits(format);
    peak =
        f.has_global_scale ? global_scale_for(f, peak) : block_scale(f, ScaleRule::Floor, peak, 1);
  }
};

// Quantizes one group. Scales that span rows, and global ones, have been written before.
struct EncodeJob {
  Grid grid;  // [batch][row][group]
  View values;
  CodeMatrix out;
  Format format;
  ScaleRule rule;

  MOEKERN_INLINE void operator()(int batch, int row, int group) const {
    const int begin = group << out.group_shift;
    const int end = lesser(begin + (1 << out.group_shift), out.columns);
    const auto for_each = [&](auto visit) { for_each_run(values, batch, row, begin, end, visit); };
    with_quantized(out.codes.type, [&](auto tag) {
      constexpr Element kElement = decltype(tag)::kValue;
      const float global = out.row_factor(batch, row);
      Affine affine;
      if constexpr (is_integer(kElement)) {
        IntegerSearch<kElement> search(!out.zeros);
        for_each([&](const float* run, int count, int) { search.bound(run, count); });
        for_each([&](const float* run, int count, int) { search.try_ranges(run, count); });
        affine = search.best();
      } else if (out.block_rows > 1) {
        affine = out.affine(batch, row, group);
      } else {
        u32 peak = 0;
        for_each([&](const float* run, int count, int) {
          peak = greater(peak, bit_cast<u32>(peak_of(run, count)));
        });
        affine.scale = block_scale(traits(format), rule, bit_cast<float>(peak), global);
      }
      if (out.block_rows == 1) store(out.scales, batch, row, group, affine.scale);
      if (out.zeros) store(out.zeros, batch, row, group, affine.offset);
      for_each([&](const float* run, int count, int column) {
        u8* to = out.codes.at(batch, row) + stream_bytes(kElement, column);
        const float origin = affine(0),
                    inverse = out.global_scale ? inverse_scale(affine.scale, global) : 0;
        if (kElement == Element::E2M1 && out.global_scale) {
          write_codes<kElement>(run, count, to,
                                [&](float x) { return code_of(kElement, x * inverse); });
        } else {
          write_codes<kElement>(run, count, to, [&](float x) {
            return scaled_code<kElement>(x - origin, affine.scale);
          });
        }
      });
    });
  }

  MOEKERN_INLINE void store(const View& view, int batch, int row, int group, float value) const {
    store_code(view.type, out.cell(view, batch, row, group), code_of(view.type, value));
  }

  template <Element kElement, class Encode>
  MOEKERN_INLINE static void write_codes(const float* run, int count, u8* to, Encode encode) {
    constexpr int kBits = bits_of(kElement), kCodes = kBits == 6 ? 4 : 8 / kBits;
    constexpr int kBytes = kCodes * kBits / 8;  // the shortest run of whole bytes
    u32 codes[kLargestGroup];
    MOEKERN_ROLLED_ON_GPU
    for (int i = 0; i < round_up(count, kSmallestGroup); ++i) {
      const u32 code = encode(run[i]);
      codes[i] = i < count ? code : 0;
    }
    const int bytes = stream_bytes(kElement, count);
    MOEKERN_ROLLED_ON_GPU
    for (int byte = 0; byte < bytes; ++byte) {
      u32 word = 0;
      for (int i = 0; i < kCodes; ++i) word |= codes[byte / kBytes * kCodes + i] << i * kBits;
      to[byte] = u8(word >> byte % kBytes * 8);
    }
  }
};

// The values of a Matrix or a CodeMatrix.
template <class Source>
struct ExpandJob {
  Grid grid;  // [batch][row][run of kSmallestGroup columns]
  Source source;
  View out;
  int first_row = 0;  // of the source

  MOEKERN_INLINE void operator()(int batch, int row, int run) const {
    const int column = run * kSmallestGroup,
              count = lesser(source.columns - column, kSmallestGroup);
    float values[kSmallestGroup];
    source.load(batch, first_row + row, column, count, values);
    const float factor = source.row_factor(batch, first_row + row);
    for (int i = 0; i < count; ++i) values[i] *= factor;
    store_run(out.type, out.at(batch, row, column), out.stride[2], count, values);
  }
};
using DequantizeJob = ExpandJob<Matrix>;
using DecodeJob = ExpandJob<CodeMatrix>;

// Moves sub-byte codes into panels. Padding gets code 0.
struct PackCodesJob {
  Grid grid;  // [expert][panel][slab]
  CodeMatrix from;
  View to;

  MOEKERN_INLINE void operator()(int expert, int panel, int slab) const {
    with_element<Element::Int4, Element::Int2, Element::E2M3>(
        from.codes.type == Element::E2M1 ? Element::Int4 : from.codes.type, [&](auto tag) {
          constexpr Element kElement = decltype(tag)::kValue;
          u8* out = to.at(expert, panel) + i64(slab) * panel_bytes(kElement, kSlabColumns);
          MOEKERN_ROLLED_ON_GPU
          for (int lane = 0; lane < kPanelRows; ++lane) {
            u8 codes[kSlabColumns] = {};
            read<kElement>(expert, panel * kPanelRows + lane, slab * kSlabColumns, codes);
            write<kElement>(codes, out + 4 * lane);
          }
        });
  }

  template <Element kElement>
  MOEKERN_INLINE void read(int expert, int row, int column, u8* codes) const {
    if (row >= from.rows) return;
    const i64 stride = from.codes.stride[2];
    const u8* stream = from.codes.at(expert, row, stream_bytes(kElement, column));
    const int count = lesser(from.columns - column, kSlabColumns);
    if (count == kSlabColumns && stride == 1) {
      // Eight codes fill a whole number of bytes; three steps spread them to a byte each.
      constexpr int kBits = bits_of(kElement);
      for (int first = 0; first < kSlabColumns; first += 8) {
        u64 word = 0;
        memcpy(&word, stream + first / 8 * kBits, kBits);
        word = spread(word, 4 * kBits, 32, 1);
        word = spread(word, 2 * kBits, 16, 0x100000001);
        word = spread(word, kBits, 8, 0x1000100010001);
        memcpy(codes + first, &word, 8);
      }
    } else {
      for (int i = 0; i < count; ++i) codes[i] = load_streamed(kElement, stream, stride, i);
    }
  }

  // In every lane that `lanes` marks, moves the upper of two fields of `bits` to bit `to`.
  MOEKERN_INLINE static u64 spread(u64 word, int bits, int to, u64 lanes) {
    const u64 mask = ((1ull << bits) - 1) * lanes;
    return (word & mask) | (word >> bits & mask) << to;
  }

  template <Element kElement>
  MOEKERN_INLINE static void write(const u8* codes, u8* out) {
    constexpr int kLines = panel_bytes(kElement, kSlabColumns) / kLineBytes;
    u32 words[kLines] = {};
    for (int plane = 0; plane < kSlabColumns / kPlaneColumns; ++plane) {
      for (int line = 0; line < 4; ++line) {
        u32 quad = 0;
        for (int byte = 0; byte < 4; ++byte) {
          quad |= u32(codes[plane * kPlaneColumns + column_in_plane(line, byte)]) << 8 * byte;
        }
        for (int i = 0; i < field_count(kElement); ++i) {
          const Field field = field_of(kElement, i);
          words[field.block_offset(plane) / kLineBytes + line] |=
              (quad >> field.shift_in_code & field.mask() * 0x01010101)
              << field.shift_in_byte(plane);
        }
      }
    }
    for (int line = 0; line < kLines; ++line) {
      *reinterpret_cast<u32*>(out + line * kLineBytes) = words[line];
    }
  }
};

// Moves scales and zeros into panels, and finds each expert's bound, which starts as zero.
struct PackScalesJob {
  Grid grid;  // [expert][panel][group]
  CodeMatrix from;
  View scales, zeros, bounds;

  MOEKERN_INLINE void operator()(int expert, int panel, int group) const {
    u32 bound = 0;
    MOEKERN_ROLLED_ON_GPU
    for (int row = panel * kPanelRows; row < (panel + 1) * kPanelRows; ++row) {
      const auto move = [&](const View& source, const View& to) {
        const u32 code =
            row < from.rows ? load_code(to.type, from.cell(source, expert, row, group)) : 0;
        store_code(to.type, Matrix::lane(to, expert, row, group), code);
        const float value = value_of(to.type, code);
        return is_finite(value) ? value : 0;
      };
      bound = greater(bound, magnitude_bits(move(from.scales, scales)));
      if (!zeros) continue;
      const float zero = move(from.zeros, zeros);
      if (zeros.type == Element::Int8) continue;
      bound = greater(bound, magnitude_bits(zero / middle_code(from.codes.type)));
    }
    raise_peak(bounds.as<u32>(expert), bound);
  }
};

#define MOEKERN_JOBS(X) \
  X(FillJob)            \
  X(PeakJob)            \
  X(PeakToScaleJob) X(EncodeJob) X(DequantizeJob) X(DecodeJob) X(PackCodesJob) X(PackScalesJob)

}  // namespace moekern
