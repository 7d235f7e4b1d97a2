// The tensor-core kernels that are built. Each entry is one instantiation of every GEMM.
#pragma once

#include "core/layer.h"

namespace moekern::cuda {

// How scales reach the K loop.
enum class Scaling {
  None,
  Direct,  // in groups of one step, read as they are stored: e8m0, or bf16 for integers
  Scaled,  // any scales, converted to a small table first
  Affine,  // likewise, with zero points, offsets or factored scales
  Sums,    // applied to the sums of each step
};

struct DecoderKind {
  Element element, operand;
  int step;  // columns between two loads of scales; it serves groups of this size or more
  Scaling scaling;
  int widest;  // tile, in tokens, that its registers allow

  MOEKERN_INLINE constexpr int entry_bytes() const {
    return scaling == Scaling::Affine ? 16 : scaling == Scaling::Scaled ? 4 : 0;
  }
};

// The less common decoders get fewer widths of tile, since each costs build time.
constexpr int kFewWidths = 128;

// The first that fits is used.
inline constexpr DecoderKind kDecoders[] = {
    {Element::BF16, Element::BF16, 128, Scaling::None, 176},
    {Element::Int4, Element::BF16, 128, Scaling::Direct, 160},
    {Element::Int4, Element::BF16, 64, Scaling::Direct, kFewWidths},
    {Element::Int4, Element::BF16, 32, Scaling::Direct, 160},
    {Element::Int2, Element::BF16, 128, Scaling::Direct, kFewWidths},
    {Element::Int2, Element::BF16, 64, Scaling::Direct, kFewWidths},
    {Element::Int2, Element::BF16, 32, Scaling::Direct, kFewWidths},
    {Element::Int4, Element::BF16, 32, Scaling::Scaled, kFewWidths},
    {Element::Int2, Element::BF16, 32, Scaling::Scaled, kFewWidths},
    {Element::Int8, Element::BF16, 32, Scaling::Scaled, kFewWidths},
    {Element::Int4, Element::BF16, 16, Scaling::Affine, kFewWidths},
    {Element::Int2, Element::BF16, 16, Scaling::Affine, kFewWidths},
    {Element::Int8, Element::BF16, 16, Scaling::Affine, kFewWidths},
    {Element::Int5, Element::BF16, 16, Scaling::Affine, kFewWidths},
    {Element::Int6, Element::BF16, 16, Scaling::Affine, kFewWidths},
    {Element::E2M1, Element::BF16, 32, Scaling::Direct, 160},
    {Element::E2M1, Element::BF16, 16, Scaling::Scaled, 160},
    {Element::E2M3, Element::BF16, 32, Scaling::Direct, kFewWidths},
    {Element::E4M3, Element::BF16, 16, Scaling::Scaled, kFewWidths},
    {Element::F16, Element::F16, 128, Scaling::None, kFewWidths},
    {Element::Int4, Element::F16, 16, Scaling::Affine, kFewWidths},
    {Element::Int2, Element::F16, 16, Scaling::Affine, kFewWidths},
    {Element::Int8, Element::F16, 16, Scaling::Affine, kFewWidths},
    {Element::Int5, Element::F16, 16, Scaling::Affine, kFewWidths},
    {Element::Int6, Element::F16, 16, Scaling::Affine, kFewWidths},
    {Element::E2M1, Element::F16, 32, Scaling::Scaled, kFewWidths},
    {Element::E2M1, Element::F16, 16, Scaling::Scaled, kFewWidths},
    {Element::E2M3, Element::F16, 32, Scaling::Scaled, kFewWidths},
    {Element::E4M3, Element::F16, 16, Scaling::Scaled, kFewWidths},
    {Element::E4M3, Element::E4M3, 128, Scaling::Sums, 144},
    {Element::E2M1, Element::E4M3, 32, Scaling::Direct, 144},
};
constexpr int kDecoderCount = sizeof kDecoders / sizeof *kDecoders;

constexpr int kFp8Decoder = kDecoderCount - 2, kFp8Group = kDecoders[kFp8Decoder].step;
static_assert(kDecoders[kFp8Decoder].scaling == Scaling::Sums);

MOEKERN_INLINE constexpr Element direct_scale_type(Element element) {
  return is_integer(element) ? Element::BF16 : Element::E8M0;
}

// Returns -1 for the float32 operand, which has one kernel for all formats.
inline int find_decoder(const Matrix& m, Element operand) {
  for (int i = 0; i < kDecoderCount; ++i) {
    const DecoderKind& kind = kDecoders[i];
    if (kind.element != m.element() || kind.operand != operand) continue;
    const bool affine = m.zeros || is_factored(m.scales.type);
    if (1 << m.group_shift < kind.step || (affine && kind.scaling != Scaling::Affine)) continue;
    const bool as_stored =
        m.scales.type == direct_scale_type(kind.element) && 1 << m.group_shift == kind.step;
    if (kind.scaling != Scaling::Direct || as_stored) return i;
  }
  return -1;
}

inline const DecoderKind& decoder_of(const Projection& p) {
  return kDecoders[find_decoder(p.weights, p.input.type)];
}

// What applies to all of an expert's matrix. It is fetched ahead of the weights: behind them, a
// load takes microseconds.
struct ExpertScales {
  float bound, global[2];
};

// Bytes of one group of a panel's scales or zeros.
MOEKERN_INLINE int cell_bytes(const View& view) { return view ? int(view.stride[2]) : 0; }

}  // namespace moekern::cuda
