// Runs layer.h on a GPU, on a stream of the program's own.
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>

#include "layer.h"

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

class GpuArena {
 public:
  const DLTensor* empty(const mk::TensorSpec& spec) {
    if (spec.shape.empty()) return nullptr;
    void* data;
    check(cudaMalloc(&data, byte_size(spec)));
    Buffer& buffer = buffers_.emplace_back(Buffer{spec.shape, {data, cudaFree}});
    buffer.tensor = {data, {kDLCUDA, 0}, int(spec.shape.size()), spec.dtype, buffer.shape.data()};
    return &buffer.tensor;
  }

 private:
  struct Buffer {
    std::vector<int64_t> shape;
    std::unique_ptr<void, decltype(&cudaFree)> memory;
    DLTensor tensor;
  };

  std::deque<Buffer> buffers_;
};

template <class AnyArena>
auto copier(AnyArena& arena, cudaStream_t stream) {
  return [&arena, stream](const DLTensor* source) {
    const mk::TensorSpec spec{{source->shape, source->shape + source->ndim}, source->dtype};
    const DLTensor* copy = arena.empty(spec);
    check(cudaMemcpyAsync(copy->data, source->data, byte_size(spec), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return copy;
  };
}

int main() try {
  const mk::Capabilities capabilities = mk::capabilities();
  if (capabilities.cuda_devices.empty()) throw std::runtime_error(capabilities.cuda_error);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  Arena host;
  GpuArena gpu;
  return run_layer(host, gpu, copier(gpu, stream), copier(host, stream), stream) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
