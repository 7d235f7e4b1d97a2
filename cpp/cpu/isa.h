// Chooses the instruction set at run time.
#pragma once

#include "core/backend.h"

namespace moekern::cpu {

// kernels.cpp is compiled once for each of these.
namespace portable {
const Backend& backend();
}
namespace avx2 {
const Backend& backend();
}
namespace avx512 {
const Backend& backend();
}

// The widest that both the processor and MOEKERN_CPU_ISA allow.
const Backend& best_backend();

// A processor's dot products, and the weights that they take.
struct Dots {
  int int8_bits = 0;  // of the widest weights
  bool bf16 = false, byte_tables = false;

  bool in_bf16(Element weights) const { return bf16 && (weights != Element::E4M3 || byte_tables); }
  bool in_int8(Element weights) const {
    return (is_integer(weights) || weights == Element::E2M1) && bits_of(weights) <= int8_bits;
  }
};
constexpr Dots kAvx2Dots{4}, kAvx512Dots{8, true, true};  // the second with all its extensions

// Those of `best_backend` on this processor.
const Dots& best_dots();

}  // namespace moekern::cpu
