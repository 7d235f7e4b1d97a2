#include "cpu/isa.h"

#include <cstdlib>
#include <stdexcept>

namespace moekern::cpu {
namespace {

enum Isa { kPortable, kAvx2, kAvx512 };

Isa allowed_isa() {
  const char* setting = std::getenv("MOEKERN_CPU_ISA");
  const std::string name = setting && *setting ? setting : "avx512";
  if (name == "portable") return kPortable;
  if (name == "avx2") return kAvx2;
  if (name == "avx512") return kAvx512;
  throw std::runtime_error("MOEKERN_CPU_ISA must be portable, avx2 or avx512, got " + name);
}

struct Choice {
  const Backend& backend;
  Dots dots;
};

Choice choose() {
  [[maybe_unused]] const Isa allowed = allowed_isa();
#ifdef __x86_64__
  // These also ask whether the operating system saves the wide registers.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (allowed >= kAvx512 && has_avx512) {
    return {avx512::backend(),
            {__builtin_cpu_supports("avx512vnni") ? kAvx512Dots.int8_bits : 0,
             __builtin_cpu_supports("avx512bf16") != 0, __builtin_cpu_supports("avx512vbmi") != 0}};
  }
  if (allowed >= kAvx2 && has_avx2) return {avx2::backend(), kAvx2Dots};
#endif
  return {portable::backend()};
}

const Choice& choice() {
  static const Choice chosen = choose();
  return chosen;
}

}  // namespace

const Backend& best_backend() { return choice().backend; }

const Dots& best_dots() { return choice().dots; }

}  // namespace moekern::cpu
