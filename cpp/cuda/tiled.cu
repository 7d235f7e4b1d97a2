// The tiled kernel of each decoder.

#include "cuda/tiled_consumer.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

const void* tiled_kernel(int decoder) {
  return kernel_for(decoder,
                    [](auto d) { return kernel<decltype(d), WeightsInRegisters<decltype(d)>>; });
}

}  // namespace moekern::cuda::MOEKERN_ARCH
