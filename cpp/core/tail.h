// What follows a layer: the combine, the sum over ranks, the residual, RMSNorm and quantization.
#pragma once

#include "core/jobs.h"

namespace moekern {

constexpr int kMaxTailColumns = 1 << 14, kMaxRanks = 8, kMaxPeerBlocks = 1024;

enum PeerStatus { kPeersAgree, kPeerIsLate, kPeersDisagree };

// Every rank's buffer has a status, a count of exchanges for each block, and then two sets of
// slots, which exchanges use by turns. A set has a slot for each block and sender: a flag and a
// row.
struct PeerBuffers {
  static constexpr int kCountsAt = 128, kSlotsAt = kCountsAt + 4 * kMaxPeerBlocks, kFlagBytes = 128;

  u8* of_rank[kMaxRanks];
  int ranks = 1, rank = 0, blocks = 0;
  i64 slot_bytes = 0, timeout_ns = 0;

  MOEKERN_INLINE u8* slot(int receiver, int set, int block, int sender) const {
    return of_rank[receiver] + kSlotsAt + ((set * blocks + block) * ranks + sender) * slot_bytes;
  }
};

struct TailCall {
  int tokens, terms, columns;
  Element type;                  // that each step's result is rounded to
  View x;                        // [token][term][column]
  View weights;                  // [token][term]
  View ids;                      // likewise; a negative one skips its term
  View shared, residual, gamma;  // [token][column]
  float eps, gamma_offset;
  View total_out, residual_out, norm_out;
  EncodeJob encode;  // without values, and with Format::Plain if it is not wanted
  PeerBuffers peers;

  MOEKERN_INLINE bool has_term(int token, int term) const {
    return !ids || ids.as<int>(token, term) >= 0;
  }
  MOEKERN_INLINE bool encodes() const { return encode.format != Format::Plain; }
  // Squares leave float32's range long before values do. `rescale` then multiplies the row by a
  // power of two, which does not change its norm, and returns the new sum.
  template <class Rescale>
  MOEKERN_INLINE float inverse_rms(float sum_of_squares, Rescale rescale) const {
    float mean = sum_of_squares / columns + eps;
    if (mean > 0x1p100f || mean < 0x1p-100f) {
      const float scale = mean > 1 ? 0x1p-80f : 0x1p100f;
      mean = rescale(scale) / columns + eps * scale * scale;
    }
    return 1 / sqrtf(mean);
  }

  // Writes every `step`th of the zeros that pad swizzled scales.
  MOEKERN_INLINE void pad_scales(i64 first, i64 step) const {
    const CodeMatrix& out = encode.out;
    if (!encodes() || out.scale_layout == ScaleLayout::LINEAR) return;
    const int groups = out.groups(), width = round_up(groups, 4), beside = width - groups;
    const int below = (round_up(tokens, swizzle_rows(out.scale_layout)) - tokens) * width;
    for (i64 i = first; i < below; i += step)
      *out.cell(out.scales, 0, tokens + int(i) / width, int(i) % width) = 0;
    for (i64 token = first; beside > 0 && token < tokens; token += step) {
      for (int group = groups; group < width; ++group) *out.cell(out.scales, 0, token, group) = 0;
    }
  }
};

}  // namespace moekern
