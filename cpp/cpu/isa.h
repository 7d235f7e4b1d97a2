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
bool has_bf16_dot();
// Whether int8 activations can multiply such weights as integers.
bool has_int8_dot(Element weights);

}  // namespace moekern::cpu
