#include "ops/backends.h"

#include <dlfcn.h>
#include <tvm/ffi/error.h>

#include <filesystem>

#include "cpu/isa.h"

namespace moekern {
namespace {

struct Plugin {
  const Backend* backend = nullptr;
  std::string error;
};

// The newest major version that the driver runs, or 0 without a driver.
int driver_cuda_version() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* query = driver ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (query) reinterpret_cast<int (*)(int*)>(query)(&version);
  return version / 1000;
}

Plugin load_plugin() {
  constexpr int kOldestCuda = 12;
  const int newest = driver_cuda_version();
  if (newest == 0) return {nullptr, "no NVIDIA driver was found"};
  if (newest < kOldestCuda) return {nullptr, "the NVIDIA driver is older than CUDA 12"};

  Dl_info self;
  dladdr(reinterpret_cast<void*>(&load_plugin), &self);
  const std::filesystem::path folder = std::filesystem::path(self.dli_fname).parent_path();
  for (int major = newest; major >= kOldestCuda; --major) {
    const std::string path = folder / ("libmoekern_cuda" + std::to_string(major) + ".so");
    if (!std::filesystem::exists(path)) continue;
    void* library = dlopen(path.c_str(), RTLD_NOW);
    void* entry = library ? dlsym(library, kPluginEntry) : nullptr;
    if (!entry) return {nullptr, dlerror()};
    const Backend* backend = reinterpret_cast<OpenPlugin>(entry)(MOEKERN_VERSION);
    return {backend, backend ? "" : path + " was not built for moekern " MOEKERN_VERSION};
  }
  return {nullptr, "this build has no kernels for CUDA " + std::to_string(newest) +
                       " or older; install moekern again with that version's nvcc on PATH"};
}

}  // namespace

const Backend& cpu_backend() { return cpu::best_backend(); }

const Backend& cuda_backend() {
  static const Plugin plugin = load_plugin();
  if (!plugin.backend) TVM_FFI_THROW(RuntimeError) << "moekern cannot use CUDA: " << plugin.error;
  return *plugin.backend;
}

}  // namespace moekern
