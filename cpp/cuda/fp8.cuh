// Multiplies in FP8. The tensor cores keep few bits of a sum, so each 128 columns get sums of their
// own, which are scaled and added in float32. Only wgmma is used: mma.sync gives other bits.
#pragma once

#include "cuda/decoder.cuh"
#include "cuda/fp8_input.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace moekern::cuda {

constexpr int kFp8Steps = 4, kFp8StepColumns = kFp8Group / kFp8Steps;

// One lane's share of a pair of rows over 128 columns. `codes` is as for Fragments, and `scales` is
// where the first of these columns has the pair's.
template <class D, bool kNibbles = D::kPacked>
class Fp8Weights {
 public:
  // What a whole task shares. For prmt, it picks the bytes of a float from a stored scale and a 1.
  MOEKERN_DEVICE static u32 constant(const Matrix& m, int) {
    const Element type = m.scales.type;
    return D::scales_last(m)       ? 0x7654
           : type == Element::F32  ? 0x3210
           : type == Element::BF16 ? 0x1044
                                   : 0;
  }
  MOEKERN_DEVICE void fetch(u32 codes, u32 scales, u32 constant) {
    const u32 bits = load_shared_32(scales);
    const float half = Pairs<Element::F16>::unpack(bits).x;
    scale_ = constant ? __uint_as_float(permute(bits, __float_as_uint(1), constant)) : half;
    codes_ = codes;
  }
  MOEKERN_DEVICE void decode(u32 (&a)[4], int step) const {
    load_matrices(a, codes_ ^ step * kFp8StepColumns);
  }
  template <int N>
  MOEKERN_DEVICE void restore(float*) const {}
  MOEKERN_DEVICE float times_scale(float token_scale) const { return token_scale * scale_; }

 private:
  u32 codes_;
  float scale_;
};

// An MXFP4 weight is an e4m3 if its scale is at most 2^kReach below a reference. That is the
// expert's largest scale, or for a row that falls further, its own largest over these columns.
template <class D>
class Fp8Weights<D, true> {
 public:
  MOEKERN_DEVICE static u32 constant(const Matrix&, int gain) { return 127 + D::kTop - 1 - gain; }
  MOEKERN_DEVICE void fetch(u32 codes, u32 scales, u32 expert_top) {
#pragma unroll
    for (int step = 0; step < kFp8Steps; ++step) {
      const uint2 pair = load_shared_64(codes + step * kBlockBytes);
      words_[0][step] = pair.x, words_[1][step] = pair.y;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        exponents_[row][step] = load_shared_8(scales + step * kPanelRows + row);
    }

    const u32 own = load_shared_16(scales + lane_index() % 4 * kPanelRows);
    moved_ = __any_sync(kAllLanes, max(expert_top - own % 256, expert_top - own / 256) > kReach);
    expert_top_ = expert_top, tops_ = 0;
    if (moved_) move_references();
    tables_[0] = 0x6c686000 - expert_top * 0x08080800;
    tables_[1] = 0x7c787470 - expert_top * 0x08080808;
    pin(tables_);
  }

  // A table of the eight magnitudes, with the scale in their exponents, is looked up by prmt.
  MOEKERN_DEVICE void decode(u32 (&a)[4], int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 exponent = exponents_[row][step], word = words_[row][step];
      const u32 small = exponent * 0x08080800 + tables_[0];
      const u32 large = exponent * 0x08080808 + tables_[1];
      const u32 magnitudes = word & 0x77777777;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 bytes = permute(small, large, magnitudes >> 16 * half);
        a[row + 2 * half] =
            bytes | (__byte_perm(word * 16, word, half ? 0x7362 : 0x5140) & 0x80808080);
      }
    }
  }

  template <int N>
  MOEKERN_DEVICE void restore(float* sums) const {
    if (!moved_) return;
    float factors[2];
    for (int row = 0; row < 2; ++row) {
      const u32 top = tops_ >> 8 * row & 255;
      factors[row] = top == 255 ? NAN : power_of_two(max(int(top - expert_top_), -127));
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }
  MOEKERN_DEVICE float times_scale(float token_scale) const { return token_scale; }

 private:
  static constexpr u32 kReach = 11;

  // It shifts the exponents, so that the usual case keeps no registers for each row's reference.
  MOEKERN_DEVICE void move_references() {
    // A group of zeros may have any scale, and quantizers often give it 1.
    u32 used = 0;
#pragma unroll
    for (int i = 0; i < 2 * kFp8Steps; ++i)
      used |= u32((words_[i / kFp8Steps][i % kFp8Steps] & 0x77777777) != 0) << i;
    used |= __shfl_xor_sync(kAllLanes, used, 1), used |= __shfl_xor_sync(kAllLanes, used, 2);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      u32 top = 0, fall = 0;
#pragma unroll
      for (u32 exponent : exponents_[row]) {
        top = max(top, (used & 1) | (exponent == 255) ? exponent : 0);
        fall = max(fall, expert_top_ - exponent), used >>= 1;
      }
      if (fall <= kReach) top = expert_top_;
      tops_ |= top << 8 * row;
#pragma unroll
      for (int step = 0; step < kFp8Steps; ++step) {
        if (top - exponents_[row][step] > kReach) words_[row][step] = 0;
        exponents_[row][step] += expert_top_ - top;
      }
    }
  }

  u32 words_[2][kFp8Steps], exponents_[2][kFp8Steps], expert_top_, tables_[2];
  u32 tops_;  // a byte for each row
  bool moved_;
};

template <int N>
MOEKERN_DEVICE void start_fp8_step(float* group_sums, const u32 (&a)[4], u64 tokens, int step) {
  if (step == 0) Wgmma<N>::template run<Element::E4M3, true>(group_sums, a, tokens);
  if (step > 0) Wgmma<N>::template run<Element::E4M3>(group_sums, a, tokens);
}

// Adds a group's finished sums to the totals. `token_scales` has a float for each of B's rows.
template <int N, class Weights>
MOEKERN_DEVICE void add_fp8_group(float* totals, float* group_sums, const Weights& weights,
                                  u32 token_scales) {
  pin<N / 2>(group_sums);
  weights.template restore<N>(group_sums);
#pragma unroll
  for (int j = 0; j < N / 8; ++j) {
    const float2 pair = load_pair<Element::F32>(token_scales + lane_index() % 4 * 8 + 32 * j);
    const float scales[] = {weights.times_scale(pair.x), weights.times_scale(pair.y)};
#pragma unroll
    for (int i = 4 * j; i < 4 * j + 4; ++i)
      totals[i] = fmaf(group_sums[i], scales[i % 2], totals[i]);
  }
}

}  // namespace moekern::cuda
