// Products with an adapter's matrices. Their bits depend on the shapes and types alone.
#pragma once

#include "cuda/ptx/sync.cuh"
#include "cuda/values.cuh"

namespace moekern::cuda {

constexpr int kAdapterWarps = 8, kAdapterThreads = 32 * kAdapterWarps;

MOEKERN_DEVICE void prefetch_matrix(const SmallMatrix& m) {
  constexpr int kLineBytes = 128;
  const int row_bytes = m.columns * bytes_of(m.values.type);
  if (m.values.stride[0] != row_bytes || m.values.stride[1] != bytes_of(m.values.type)) return;
#pragma unroll 1
  for (i64 byte = kLineBytes * threadIdx.x; byte < i64(m.rows) * row_bytes;
       byte += kLineBytes * blockDim.x)
    prefetch_to_l2(m.values.data + byte);
}

// Adjacent values that are fetched now and unpacked later, so that many loads are in flight. They
// are aligned and of kBytes each, or lie in any way if that is kAnyLayout.
constexpr int kAnyLayout = 0;
template <int kBytes>
class Piece {
 public:
  // Past the row's end it holds zeros or some of the row's values: a choice would stall the load.
  MOEKERN_DEVICE void fetch(const View& row, int column, int columns) {
    if constexpr (kBytes == kAnyLayout) {
      Values values;
      load_values(row.type, row.at(column), row.stride[0], columns - column, values);
      memcpy(words_, values, sizeof values);
    } else {
      const u8* const from = row.data + min(column, columns - kWidth) * kBytes;
      for (int i = 0; i < kBytes / 2; ++i)
        words_[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    }
  }
  MOEKERN_DEVICE void fetch(const SmallMatrix& m, int row, int column) {
    fetch(View{m.values.at(row), {m.values.stride[1]}, m.values.type}, column, m.columns);
  }
  MOEKERN_DEVICE void fetch_half(int half, const SmallMatrix& m, int row, int column) {
    if constexpr (kBytes == 2) {
      const u8* const from = m.values.at(row) + 2 * min(column, m.columns - 4);
      const uint2 two = __ldcg(reinterpret_cast<const uint2*>(from));
      (half ? words_->z : words_->x) = two.x, (half ? words_->w : words_->y) = two.y;
    } else {
      float four[4];
      for (int i = 0; i < 4; ++i) four[i] = m.values.load(row, min(column + i, m.columns - 1));
      memcpy(words_ + half, four, sizeof four);
    }
  }

  MOEKERN_DEVICE void clear_if(bool wanted) {
    for (uint4& four : words_) four = wanted ? uint4{} : four;
  }

  MOEKERN_DEVICE void unpack(Element type, Values& values) const {
    if constexpr (kBytes != 2) {
      memcpy(values, words_, sizeof values);
    } else if (type == Element::BF16) {
      unpack_values<Element::BF16>(words_[0], values);
    } else {
      unpack_values<Element::F16>(words_[0], values);
    }
  }

 private:
  uint4 words_[kBytes == 2 ? 1 : 2];
};

inline bool has_short_vectors(const Adapters& m) {
  const View& v = m.values;
  return bits_of(v.type) == 16 && m.column_stride == 2 && m.columns % kWidth == 0 &&
         (reinterpret_cast<i64>(v.data) | v.stride[0] | v.stride[1] | v.stride[2]) % 16 == 0;
}

// TF32 holds any 16-bit value, and a float32 is the sum of two.
MOEKERN_DEVICE float tf32_part(float value) {
  return __uint_as_float(__float_as_uint(value) & ~0x1fffu);
}

struct Tf32Parts {
  Values high, low;

  template <int kBytes>
  MOEKERN_DEVICE Tf32Parts(const Piece<kBytes>& piece, Element type) {
    piece.unpack(type, high);
#pragma unroll
    for (int i = 0; kBytes != 2 && i < kWidth; ++i) {
      const float whole = high[i];
      high[i] = tf32_part(whole), low[i] = whole - high[i];
    }
  }
};

// Which lane holds which k does not matter, as long as both operands agree.
MOEKERN_DEVICE void add_tf32_product(float (&sums)[4], const Values& upper, const Values& lower,
                                     const Values& input) {
#pragma unroll
  for (int i = 0; i < kWidth; i += 2)
    mma_tf32(sums, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, input[i], input[i + 1]);
}

using PartialSums = float4[kAdapterThreads];

// The block multiplies a matrix of long rows by kGroupRoutes vectors, of which `x` is number
// lane / 4. It calls emit(row, vector, sum) in one thread for each result.
template <int kMatrixBytes, int kInputBytes, class Emit>
MOEKERN_DEVICE void shrink(const SmallMatrix& m, const View& x, PartialSums& partial, Emit emit) {
  constexpr int kStep = kAdapterWarps * 4 * kWidth;
  constexpr int kDepth = kMatrixBytes == kAnyLayout ? 1 : kInputBytes == 2 ? 4 : 3;
  const int lane = lane_index(), own = (threadIdx.x / 32 * 4 + lane % 4) * kWidth;
  const bool long_matrix = kMatrixBytes != 2 && m.values.type == Element::F32,
             long_input = kInputBytes != 2 && x.type == Element::F32;
#pragma unroll 1
  for (int first = 0; first < m.rows; first += kPanelRows) {
    float totals[4] = {};
#pragma unroll 1
    for (int begin = 0; begin < m.columns; begin += kDepth * kStep) {
      Piece<kMatrixBytes> rows[kDepth][2];
      Piece<kInputBytes> inputs[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const int column = begin + d * kStep + own;
        for (int i = 0; i < 2; ++i)
          rows[d][i].fetch(m, min(first + 8 * i + lane / 4, m.rows - 1), column);
        inputs[d].fetch(x, column, m.columns);
      }
      keep_order();
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        inputs[d].clear_if(begin + d * kStep + own >= m.columns);
        const Tf32Parts upper(rows[d][0], m.values.type), lower(rows[d][1], m.values.type),
            input(inputs[d], x.type);
        // The MMA truncates its sums, so they are kept short.
        float sums[4] = {};
        if (long_matrix) add_tf32_product(sums, upper.low, lower.low, input.high);
        if (long_input) add_tf32_product(sums, upper.high, lower.high, input.low);
        add_tf32_product(sums, upper.high, lower.high, input.high);
        for (int i = 0; i < 4; ++i) totals[i] += sums[i];
      }
    }
    partial[threadIdx.x] = {totals[0], totals[1], totals[2], totals[3]};
    __syncthreads();
    const int holder = threadIdx.x / 4, i = threadIdx.x % 4, row = first + i / 2 * 8 + holder / 4;
    if (holder < 32 && row < m.rows) {
      float sum = 0;
      for (int warp = 0; warp < kAdapterWarps; ++warp) sum += (&partial[32 * warp + holder].x)[i];
      emit(row, holder % 4 * 2 + i % 2, sum);
    }
    __syncthreads();
  }
}

constexpr int kExpandedRows = 4 * kWidth;

// A warp multiplies kParts times kExpandedRows short rows by kGroupRoutes vectors. row_at(part, i)
// is a row of the matrix, and input_at(part) is vector number lane / 4, in shared memory. The lane
// gets that vector's sums for kWidth rows of each part, from lane % 4 * kWidth on.
template <int kBytes, int kParts, class RowAt, class InputAt>
MOEKERN_DEVICE void expand(const SmallMatrix& m, RowAt row_at, InputAt input_at,
                           Values (&totals)[kParts]) {
  const int lane = lane_index();
#pragma unroll 1
  for (int column = lane % 4 * 4; column < round_up(m.columns, 16); column += 16) {
    // Two loads of four values make a piece.
    Piece<kBytes> pieces[kParts][2];
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) {
      pieces[i / 4][i % 4 / 2].fetch_half(
          i % 2, m, row_at(i / 4, lane / 8 * 8 + i % 4 * 2 + lane / 4 % 2), column);
    }
    keep_order();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      // The vectors fill half of the MMA's rows, and their low parts the other half.
      const float4 four = *reinterpret_cast<const float4*>(input_at(part) + column);
      float inputs[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float whole = column + i < m.columns ? (&four.x)[i] : 0;
        inputs[i / 2][i % 2 * 2] = tf32_part(whole);
        inputs[i / 2][i % 2 * 2 + 1] = whole - tf32_part(whole);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Tf32Parts rows(pieces[part][j / 2], m.values.type);
        float sums[4] = {};
        const auto add = [&](const Values& values) {
          for (int i = 0; i < 2; ++i)
            mma_tf32(sums, inputs[i], values[j % 2 * 4 + 2 * i], values[j % 2 * 4 + 2 * i + 1]);
        };
        if (kBytes != 2 && m.values.type == Element::F32) add(rows.low);
        add(rows.high);
        for (int i = 0; i < 2; ++i) totals[part][2 * j + i] += sums[i] + sums[2 + i];
      }
    }
  }
}

}  // namespace moekern::cuda
