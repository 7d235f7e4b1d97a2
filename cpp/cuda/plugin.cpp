// The CUDA backend: which kernels a call runs, and in what order.
#include <cstring>
#include <sstream>

#include "cuda/arch.h"
#include "cuda/passes.h"
#include "cuda/streaming.h"
#include "cuda/tiled.h"
#include "cuda/tuning.h"

namespace moekern::cuda {
namespace {

// Walks through a call's steps, either to launch them or to name them.
class Schedule {
 public:
  Schedule(const LayerCall& call, const Device& device) : call_(call), device_(device) {
    for (int fc : {kFc1, kFc2})
      decoders_[fc] = find_decoder(call.projection(fc).weights, call.projection(fc).input.type);
    streaming_ = plan_streaming(call, device);
    // Fewer routes seldom share both an expert and an adapter.
    grouped_ = call.lora.indices && !streaming_ &&
               call.routes() > i64(call.experts()) * call.lora.fc1_a.adapters;
    if (!grouped_) call_.lora.groups = nullptr;
    const View& x = call.x;
    const bool as_it_is = !call.fc1.rounding && x.type == call.fc1.input.type;
    x_in_place_ = call.reads_x_in_place() && (as_it_is || (streaming_ && call.in_fp8()));
    if (x_in_place_) call_.fc1.input.data = x.data, call_.fc1.input.stride = x.stride[0];
  }

  // Calls step(name, launch) for each kernel, where launch(launcher) starts it.
  template <class Step>
  void walk(Step step) {
    const auto pass = [&](const char* name, void (*start)(const Launcher&, const LayerCall&)) {
      step(name, [&](const Launcher& launch) { start(launch, call_); });
    };
    const std::optional<StreamPlan>& streaming = streaming_;
    const int limit = streaming ? 0 : lesser(limit_of(kFc1), limit_of(kFc2));
    const bool on_tensor_cores = !streaming && decoders_[kFc1] >= 0 && decoders_[kFc2] >= 0;
    const int cluster = on_tensor_cores ? cluster_size(call_, limit, device_) : 1;
    const bool wide = !streaming && uses_wide_fp8(call_);
    const auto gemm = [&](int first, int last) {
      const int decoder = decoders_[first];
      if (streaming) {
        step(first == kFc1
                 ? (streaming->fc1.parts > 1 ? "streaming fc1 (split K)" : "streaming fc1")
                 : "streaming fc2 and combine",
             [&](const Launcher& launch) {
               const StreamShape& s = first == kFc1 ? streaming->fc1 : streaming->fc2;
               const auto kernel =
                   device_.hopper ? hopper::streaming_kernel : ampere::streaming_kernel;
               launch(kernel(decoder, first, s.parts > 1),
                      {s.blocks.value, 32 * s.warps, s.shared_bytes}, call_, s);
             });
      } else if (decoder < 0) {
        step("float32 gemm",
             [&](const Launcher& launch) { multiply_float32(launch, call_, first, limit); });
      } else {
        step(wide             ? "tiled gemm (wgmma, tokens in registers)"
             : cluster > 1    ? "tiled gemm (wgmma, in clusters)"
             : device_.hopper ? "tiled gemm (wgmma)"
                              : "tiled gemm (mma.sync)",
             [&](const Launcher& launch) {
               const TiledShape s = plan_tiled(call_, first, last, limit, cluster, device_);
               const auto kernel = device_.hopper ? hopper::tiled_kernel : ampere::tiled_kernel;
               launch(wide ? hopper::wide_fp8_kernel() : kernel(decoder),
                      {device_.multiprocessors / cluster * cluster, kTiledThreads, s.shared_bytes,
                       cluster},
                      call_, s);
             });
      }
    };

    if (streaming) {
      call_.sorting = {};
    } else {
      step("sort", [&](const Launcher& launch) {
        sort_routes(launch, call_, limit * cluster, wide ? kWideFp8Step : kSmallestTileLimit);
      });
      if (grouped_) pass("group by adapter", group_routes);
    }
    if (call_.stage != Stage::Fc2 && !x_in_place_) pass("stage x", stage_input);
    if (!streaming && call_.fused_activation && decoders_[kFc1] == decoders_[kFc2]) {
      gemm(kFc1, kFc2);
    } else {
      if (call_.stage != Stage::Fc2) gemm(kFc1, kFc1);
      if (call_.lora.indices) {
        pass("adapters and activate", activate_with_adapters);
      } else if (!call_.fused_activation) {
        pass("activate", stage_intermediate);
      }
      if (call_.stage == Stage::Fc1) return;
      gemm(kFc2, kFc2);
    }
    if (!streaming) pass("combine", combine);
    if (call_.lora.indices && streaming) pass("adapters", adapt_fc2);
    if (call_.lora.indices) pass("add deltas", add_deltas);
  }

 private:
  int limit_of(int fc) const {
    return decoders_[fc] < 0 ? kFloat32TileLimit : tile_limit(call_, fc, device_);
  }

  LayerCall call_;
  const Device& device_;
  int decoders_[2];
  std::optional<StreamPlan> streaming_;
  bool grouped_, x_in_place_;
};

class CudaBackend final : public Backend {
 public:
  std::vector<std::string> devices() const override {
    int count;
    check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
    std::vector<std::string> names;
    bool any_supported = false;
    for (int index = 0; index < count; ++index) {
      cudaDeviceProp properties;
      check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
      names.push_back(properties.name);
      any_supported |= Device::describe(index).supported();
    }
    if (!any_supported) Device::at(0);  // throws the reason
    return names;
  }

  std::string explain(const LayerCall& call, int device) const override {
    std::ostringstream text;
    const char* separator = ": ";
    text << "cuda:" << device;
    Schedule(call, Device::at(device)).walk([&](const char* name, auto) {
      text << separator << name;
      separator = ", ";
    });
    return text.str();
  }

  bool multiplies_fp8(int device) const override { return Device::describe(device).hopper; }

  int fastest_variant(const std::vector<LayerCall>& calls, Queue queue) const override {
    return time_variants(queue, [&](int variant, Queue captured) {
      for (LayerCall call : calls) call.variant = variant, run(call, captured);
    });
  }

  void run(const LayerCall& call, Queue queue) const override {
    const Launcher launcher(queue);
    if (call.stage == Stage::Combine) return combine(launcher, call);
    Schedule(call, launcher.device()).walk([&](const char*, auto launch) { launch(launcher); });
  }

#define X(Job) \
  void run(const Job& job, Queue queue) const override { run_job(Launcher(queue), job); }
  MOEKERN_JOBS(X)
  MOEKERN_STAGE_JOBS(X)
  X(RouteCall)
  X(SortCall)
  X(BgmvCall)
  X(TailCall)
#undef X
};

}  // namespace
}  // namespace moekern::cuda

extern "C" __attribute__((visibility("default"))) const moekern::Backend* moekern_cuda_backend(
    const char* version) {
  static const moekern::cuda::CudaBackend backend;
  return std::strcmp(version, MOEKERN_BUILD_ID) == 0 ? &backend : nullptr;
}
