// The host's side of CUDA: devices, errors and launches.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "core/backend.h"

namespace moekern::cuda {

void check(cudaError_t status, const char* call);

void* driver_address(const char* name);

// Looked up at run time, so that the plug-in does not link to the driver.
template <class Function>
Function driver_function(const char* name) {
  return reinterpret_cast<Function>(driver_address(name));
}

struct Device {
  int index, sm, multiprocessors;
  int shared_bytes;       // the most that a block can have
  bool hopper;            // whether the sm_90a kernels run
  bool dependent_launch;  // whether a kernel may start before the one ahead of it ends

  bool supported() const { return sm >= 80; }

  static const Device& describe(int index);
  // Also throws if the device is not supported.
  static const Device& at(int index);
};

struct Geometry {
  long long blocks;
  int threads, shared_bytes = 0, cluster = 1;
  int layers = 1;  // the grid's second axis
};

// Makes a device current for as long as it lives, and launches on one of its streams.
class Launcher {
 public:
  explicit Launcher(Queue queue);
  Launcher(const Launcher&) = delete;
  ~Launcher();

  const Device& device() const { return device_; }

  // Every kernel calls wait_for_previous_kernel() before it touches memory that another writes.
  template <class... Arguments>
  void operator()(const void* kernel, Geometry geometry, const Arguments&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch(kernel, geometry, const_cast<void**>(pointers));
  }

  template <class... Arguments>
  void operator()(void (*kernel)(Arguments...), Geometry geometry,
                  const Arguments&... arguments) const {
    (*this)(reinterpret_cast<const void*>(kernel), geometry, arguments...);
  }

 private:
  void launch(const void* kernel, Geometry geometry, void** arguments) const;

  Device device_;
  cudaStream_t stream_;
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

}  // namespace moekern::cuda
