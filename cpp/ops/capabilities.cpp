// What this build and this machine offer.
#include "cpu/threads.h"
#include "ops/backends.h"
#include "ops/checker.h"
#include "ops/dispatch.h"

namespace moekern {
namespace {

constexpr int kMaxThreads = 4096;
constexpr Element kPlainTypes[] = {Element::BF16, Element::F16, Element::F32};

// What `quantize` gives by default, as far as the choice of a kernel goes.
Matrix default_weights(const FormatTraits& format) {
  Matrix m;
  m.codes.type = format.element, m.scales.type = format.scale_type;
  m.group_shift = group_shift(format.group), m.panel_shift = kBlockPanelsShift;
  return m;
}

struct DeviceKind {
  const char* name;
  cpu::Dots dots;
  bool cuda = false, fp8 = false;
};

void list_support(const DeviceKind& kind, std::vector<Support>& support) {
  const auto add = [&](const char* format, const Matrix& weights) {
    for (Format rounding : kActivationFormats) {
      for (Element x : kPlainTypes) {
        const Element operand =
            kind.fp8 && has_fp8_operand(weights, {rounding})
                ? Element::E4M3
                : operand_type(kind.cuda, weights.element(), x, {rounding}, kind.dots);
        support.push_back({kind.name, format, name_of(rounding), name_of(x), name_of(operand)});
      }
    }
  };
  for (Element plain : kPlainTypes) add(name_of(plain), default_weights({plain}));
  for (const auto& [format, name] : Names<Format>::kAll) add(name, default_weights(traits(format)));
}

}  // namespace

void set_num_threads(int threads) {
  Checker("set_num_threads", Checker::kDescribe).range("threads", threads, 0, kMaxThreads);
  cpu::set_thread_count(threads);
}

ThreadPool* set_thread_pool(ThreadPool* pool) { return cpu::exchange_callers_pool(pool); }

Capabilities capabilities() {
  Capabilities result;
  result.version = MOEKERN_VERSION;
  result.cpu_isa = cpu_backend().devices().front();
  result.cpu_threads = cpu::thread_count();
  try {
    result.cuda_devices = cuda_backend().devices();
  } catch (const std::exception& error) {
    result.cuda_error = error.what();
  }
  list_support({"cpu", cpu::best_dots()}, result.support);
  if (!result.cuda_devices.empty())
    list_support({"cuda", {}, true, cuda_backend().multiplies_fp8(0)}, result.support);
  return result;
}

std::vector<Support> support_table() {
  constexpr DeviceKind kKinds[] = {{"portable"},
                                   {"avx2", cpu::kAvx2Dots},
                                   {"avx512", cpu::kAvx512Dots},
                                   {"sm_80", {}, true},
                                   {"sm_90", {}, true, true}};
  std::vector<Support> support;
  for (const DeviceKind& kind : kKinds) list_support(kind, support);
  return support;
}

}  // namespace moekern
