// The one rule that picks a GEMM for a device, weights and activations.
#pragma once

#include "core/layer.h"
#include "cpu/isa.h"

namespace moekern {

constexpr Format kActivationFormats[] = {Format::Plain, Format::Int8,  Format::Fp8,
                                         Format::Mxfp8, Format::Mxfp4, Format::Nvfp4};

// The type that a GEMM multiplies in. Float32 serves every combination, so the rule is total;
// a narrower type is chosen where the device has one and it costs no precision that was asked for.
inline Element operand_type(bool cuda, Element weights, Element x, InputRounding rounding,
                            const cpu::Dots& dots) {
  if (!cuda && rounding.format == Format::Int8 && dots.in_int8(weights)) return Element::Int8;
  const Element carrier = rounding ? Element::BF16 : x;
  if (is_plain(weights) && weights != carrier) return Element::F32;
  if (cuda) return carrier;
  return carrier == Element::BF16 && dots.in_bf16(weights) ? Element::BF16 : Element::F32;
}

// Whether FP8 tensor cores, where there are any, can stand in for bf16 ones. Their sums are scaled
// once for 128 columns, by a factor that a panel's rows share. MXFP4's scales fit in the exponent.
inline bool has_fp8_operand(const Matrix& m, InputRounding rounding) {
  if (rounding.format != Format::Fp8) return false;
  if (m.element() == Element::E2M1) return m.scales.type == Element::E8M0;
  const bool in_blocks = m.panel_shift > 0 && 1 << m.group_shift == kLargestGroup;
  return m.element() == Element::E4M3 && is_plain(m.scales.type) &&
         (in_blocks || m.group_shift == kWholeRowShift);
}

// The GPU's copy engines want rows in order and aligned to 16 bytes.
inline bool suits_copy_engine(const Matrix& m) {
  if (is_packed(m.element())) return true;
  const i64* stride = m.codes.stride;
  const View rows{m.codes.data, {stride[1], stride[2]}, m.element()};
  return has_aligned_rows(rows, m.columns) && stride[1] >= m.columns * stride[2] &&
         stride[0] % 16 == 0 && stride[0] >= m.rows * stride[1];
}

inline Element operand_type(bool cuda, const Matrix& weights, Element x, InputRounding rounding) {
  if (cuda && !suits_copy_engine(weights)) return Element::F32;
  return operand_type(cuda, weights.element(), x, rounding, cpu::best_dots());
}

}  // namespace moekern
