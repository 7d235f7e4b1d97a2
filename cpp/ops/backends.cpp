#include "ops/backends.h"

#include <dlfcn.h>
#include <tvm/ffi/error.h>

#include <algorithm>
#include <filesystem>

#include "cpu/isa.h"

namespace moekern {
namespace {

struct Plugin {
  const Backend* backend = nullptr;
  std::string error;
};

// The major versions of CUDA that have a wheel, and the first driver for each.
constexpr int kOldestCuda = 12, kNewestCuda = 13;
constexpr int kFirstDrivers[] = {525, 580};

// The newest major version that the driver runs, or 0 without a driver.
int driver_cuda_version() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* query = driver ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (query) reinterpret_cast<int (*)(int*)>(query)(&version);
  return version / 1000;
}

// A source build has its plug-in beside this library, and a wheel of kernels beside the package.
std::vector<std::string> find_plugins(int major) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&find_plugins), &self);
  const std::filesystem::path own = std::filesystem::path(self.dli_fname).parent_path();
  const std::string name = "moekern_cuda" + std::to_string(major);
  std::vector<std::string> paths;
  for (const std::filesystem::path& folder : {own, own / "../.." / name / "lib"}) {
    std::error_code missing;
    const auto path = std::filesystem::canonical(folder / ("lib" + name + ".so"), missing);
    if (!missing) paths.push_back(path);
  }
  return paths;
}

std::string wheel(int major) {
  return "moekern-cuda" + std::to_string(std::min(major, kNewestCuda)) + "==" MOEKERN_VERSION;
}

std::string driver_for(int major) {
  return "NVIDIA driver " + std::to_string(kFirstDrivers[major - kOldestCuda]) + " or later";
}

Plugin open_plugin(const std::string& path, int major) {
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* entry = library ? dlsym(library, kPluginEntry) : nullptr;
  if (!entry) return {nullptr, dlerror() + ("; install " + wheel(major) + " again")};
  if (const Backend* backend = reinterpret_cast<OpenPlugin>(entry)(MOEKERN_BUILD_ID))
    return {backend};
  return {nullptr, path +
                       " is for another version than this moekern, " MOEKERN_BUILD_ID
                       "; install moekern and " +
                       wheel(major) + " from one release"};
}

// The newest plug-in that the driver runs and that matches this library.
Plugin load_plugin() {
  const int driver = driver_cuda_version();
  if (driver == 0) return {nullptr, "no NVIDIA driver was found"};
  const std::string limit = "the driver runs CUDA " + std::to_string(driver);
  if (driver < kOldestCuda) return {nullptr, limit + "; install " + driver_for(kOldestCuda)};

  Plugin refused;
  for (int major = driver; major >= kOldestCuda; --major) {
    for (const std::string& path : find_plugins(major)) {
      const Plugin plugin = open_plugin(path, major);
      if (plugin.backend) return plugin;
      if (refused.error.empty()) refused = plugin;
    }
  }
  if (!refused.error.empty()) return refused;
  for (int major = driver + 1; major <= kNewestCuda; ++major) {
    if (find_plugins(major).empty()) continue;
    return {nullptr, limit + ", but the installed kernels need CUDA " + std::to_string(major) +
                         "; install " + wheel(driver) + ", or " + driver_for(major)};
  }
  return {nullptr, "no GPU kernels are installed, and " + limit + "; install " + wheel(driver) +
                       " beside moekern, or build moekern with nvcc on PATH"};
}

}  // namespace

const Backend& cpu_backend() { return cpu::best_backend(); }

const Backend& cuda_backend() {
  static const Plugin plugin = load_plugin();
  if (!plugin.backend) TVM_FFI_THROW(RuntimeError) << "moekern cannot use CUDA: " << plugin.error;
  return *plugin.backend;
}

}  // namespace moekern
