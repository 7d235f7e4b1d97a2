// What this build and this machine offer.
#include "cpu/threads.h"
#include "ops/backends.h"
#include "ops/checker.h"
#include "ops/dispatch.h"

namespace moekern {
namespace {

constexpr int kMaxThreads = 4096;
constexpr Element kPlainTypes[] = {Element::BF16, Element::F16, Element::F32};

void list_support(bool cuda, std::vector<Support>& support) {
  const auto add = [&](const char* format, Element weights) {
    for (Format rounding : kActivationFormats) {
      for (Element x : kPlainTypes) {
        support.push_back({cuda ? "cuda" : "cpu", format, name_of(rounding), name_of(x),
                           name_of(operand_type(cuda, weights, x, {rounding}))});
      }
    }
  };
  for (Element plain : kPlainTypes) add(name_of(plain), plain);
  for (const auto& [format, name] : Names<Format>::kAll) add(name, traits(format).element);
}

}  // namespace

void set_num_threads(int threads) {
  Checker("set_num_threads", Checker::kDescribe).range("threads", threads, 0, kMaxThreads);
  cpu::set_thread_count(threads);
}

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
  list_support(false, result.support);
  if (!result.cuda_devices.empty()) list_support(true, result.support);
  return result;
}

}  // namespace moekern
