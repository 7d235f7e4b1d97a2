// Quantizes, routes and runs a layer, on whichever device the arena's tensors are.
#pragma once

#include <cstdio>

#include "arena.h"
#include "reference.h"

constexpr int64_t kTokens = 5, kExperts = 4, kTopK = 2, kHidden = 256, kInner = 128;

// `to_device` and `to_host` copy a tensor. Returns whether the result is right.
template <class DeviceArena, class ToDevice, class ToHost>
bool run_layer(Arena& host, DeviceArena& device, ToDevice to_device, ToHost to_host,
               mk::Stream stream = nullptr) {
  const DLTensor* fc1 = to_device(host.random({kExperts, 2 * kInner, kHidden}, 0.06f));
  const DLTensor* fc2 = to_device(host.random({kExperts, kHidden, kInner}, 0.09f));
  const mk::Experts experts{quantize(device, *fc1, mk::Format::Int4, stream),
                            quantize(device, *fc2, mk::Format::Int4, stream),
                            mk::ActivationType::Swiglu, mk::GateLayout::GateUp};

  const mk::Batch batch{to_device(host.random({kTokens, kHidden}, 1)),
                        device.empty({{kTokens, kTopK}, kFloat32}),
                        device.empty({{kTokens, kTopK}, kInt32})};
  mk::route(*to_device(host.random({kTokens, kExperts}, 1)), {kTopK}, *batch.topk_weights,
            *batch.topk_indices, nullptr, stream);

  const DLTensor* out = device.empty({{kTokens, kHidden}, kFloat32});
  const DLTensor* workspace = device.empty({{mk::workspace_size(batch, experts)}, kUint8});
  mk::fused_moe(batch, experts, *out, *workspace, stream);

  mk::dequantize(experts.fc1, *fc1, stream);
  mk::dequantize(experts.fc2, *fc2, stream);
  const double error =
      worst_error({to_host(batch.x), to_host(batch.topk_weights), to_host(batch.topk_indices)},
                  to_host(fc1), to_host(fc2), values(to_host(out)));
  std::printf("%s\nrelative error: %.1e\n", mk::explain(batch, experts).c_str(), error);
  return error < 1e-5;
}
