#include "cuda/device.h"

#include <cudaTypedefs.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>

namespace moekern::cuda {
namespace {

// Whether an environment variable holds its one allowed value.
bool is_set(const char* name, const std::string& value) {
  const char* setting = std::getenv(name);
  if (!setting || !*setting) return false;
  if (setting == value) return true;
  throw std::runtime_error(std::string(name) + " must be unset or " + value + ", got " + setting);
}

Device query(int index) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, index), "cudaDeviceGetAttribute");
    return value;
  };
  const int sm = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                 attribute(cudaDevAttrComputeCapabilityMinor);
  // Forced kernels also get the least shared memory of any GPU that they serve.
  constexpr int kSm86SharedBytes = 99 << 10;
  const bool forced = is_set("MOEKERN_CUDA_ARCH", "sm_80"), hopper = sm == 90 && !forced;
  return {index,
          sm,
          attribute(cudaDevAttrMultiProcessorCount),
          forced ? kSm86SharedBytes : attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          hopper,
          hopper && !is_set("MOEKERN_CUDA_PDL", "0")};
}

void allow_shared_memory(const void* kernel, const Device& device) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, device.index})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int dynamic = device.shared_bytes - attributes.sharedSizeBytes;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic),
        "cudaFuncSetAttribute");
  // Kernels can share an SM only if they split its memory alike.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "cudaFuncSetAttribute");
  allowed.insert({kernel, device.index});
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("moekern: ") + call + " failed: " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
      status == cudaErrorUnsupportedPtxVersion) {
    message += "; install an NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
               "." + std::to_string(CUDART_VERSION % 1000 / 10) + " or later";
  }
  throw std::runtime_error(message);
}

void* driver_address(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), name);
  if (!address) check(cudaErrorSymbolNotFound, name);
  return address;
}

const Device& Device::describe(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  const auto found = devices.find(index);
  return found != devices.end() ? found->second
                                : devices.emplace(index, query(index)).first->second;
}

const Device& Device::at(int index) {
  const Device& device = describe(index);
  if (device.supported()) return device;
  throw std::runtime_error(
      "moekern needs a GPU of sm_80 or later, but cuda:" + std::to_string(index) + " is sm_" +
      std::to_string(device.sm) + ". No plug-in serves it: install a newer GPU, or use the CPU");
}

// The previous context is restored through the driver: cudaSetDevice would create one on a device
// that the caller may never have used.
Launcher::Launcher(Queue queue)
    : device_(Device::at(queue.device)), stream_(cudaStream_t(queue.stream)) {
  const int device = queue.device;
  device_.dependent_launch &= queue.pdl;
  static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  int current;
  check(cudaGetDevice(&current), "cudaGetDevice");
  get_context(reinterpret_cast<CUcontext*>(&previous_context_));
  switched_ = current != device;
  if (switched_ || !previous_context_) check(cudaSetDevice(device), "cudaSetDevice");
}

Launcher::~Launcher() {
  static const auto set_context = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  if (switched_) set_context(CUcontext(previous_context_));
}

void Launcher::launch(const void* kernel, Geometry geometry, void** arguments) const {
  if (geometry.shared_bytes > 0) allow_shared_memory(kernel, device_);
  cudaLaunchAttribute attributes[2] = {}, *next = attributes;
  if (device_.dependent_launch) {
    next->id = cudaLaunchAttributeProgrammaticStreamSerialization;
    next++->val.programmaticStreamSerializationAllowed = 1;
  }
  if (geometry.cluster > 1) {
    next->id = cudaLaunchAttributeClusterDimension;
    next++->val.clusterDim = {unsigned(geometry.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{dim3(geometry.blocks, geometry.layers),
                                  dim3(geometry.threads),
                                  size_t(geometry.shared_bytes),
                                  stream_,
                                  attributes,
                                  unsigned(next - attributes)};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "a kernel launch");
}

}  // namespace moekern::cuda
