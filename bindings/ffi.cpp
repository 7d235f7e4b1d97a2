// The TVM-FFI exports: every op on tensors. Inputs come first and outputs last.
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include "arguments.h"
#include "ops/weights.h"

namespace moekern::bindings {
namespace {

Stream stream_of(const DLTensor* tensor) {
  const DLDeviceType type = tensor ? tensor->device.device_type : kDLCPU;
  return type == kDLCUDA || type == kDLCUDAManaged
             ? TVMFFIEnvGetStream(kDLCUDA, tensor->device.device_id)
             : nullptr;
}

// The caller's workspace, or one from its framework's allocator, which spares Python two calls.
class Scratch {
 public:
  Scratch(Arguments& a, const Batch& batch, const Experts& experts, const DLTensor& out)
      : tensor_(a.tensor_or_none()) {
    if (tensor_) return;
    owned_ = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {workspace_size(batch, experts)},
                                            {kDLUInt, 8, 1}, out.device);
    tensor_ = owned_.GetDLTensorPtr();
  }

  const DLTensor& operator*() const { return *tensor_; }

 private:
  const DLTensor* tensor_;
  tvm::ffi::Tensor owned_;
};

}  // namespace

#define MOEKERN_EXPORT(name)                                                                    \
  static void name##_body(Arguments& a, tvm::ffi::Any& result);                                 \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* values, int count, \
                                                     TVMFFIAny* result) {                       \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                  \
    Arguments arguments(#name, values, count);                                                  \
    name##_body(arguments, *reinterpret_cast<tvm::ffi::Any*>(result));                          \
    TVM_FFI_SAFE_CALL_END();                                                                    \
  }                                                                                             \
  static void name##_body(Arguments& a, [[maybe_unused]] tvm::ffi::Any& result)

MOEKERN_EXPORT(check_experts) { check(read_experts(a)); }

// So that weights which cannot be packed are refused before they are encoded.
MOEKERN_EXPORT(check_quantize) {
  Checker check("quantize", Checker::kDescribe);
  check_weights(check, "w", {&a.tensor()}, {{"E"}, {"N"}, {"K"}});
}

MOEKERN_EXPORT(workspace_size) {
  const Batch batch = read_batch(a);
  result = workspace_size(batch, read_experts(a));
}

MOEKERN_EXPORT(explain) {
  const Batch batch = read_batch(a);
  result = explain(batch, read_experts(a));
}

MOEKERN_EXPORT(fused_moe) {
  const Batch batch = read_batch(a);
  const Experts experts = read_experts(a);
  const DLTensor& out = a.tensor();
  fused_moe(batch, experts, out, *Scratch(a, batch, experts, out), stream_of(&out));
}

MOEKERN_EXPORT(tune) {
  const Batch batch = read_batch(a);
  const Experts experts = read_experts(a);
  const DLTensor& out = a.tensor();
  result = tune(batch, experts, out, *Scratch(a, batch, experts, out), stream_of(&out));
}

MOEKERN_EXPORT(sort) {
  const DLTensor& given = a.tensor();
  const Selection selection{a.optional_tensor(), a.optional_tensor(), a.optional_tensor()};
  const DLTensor &ids = a.tensor(), &routes = a.tensor(), &offsets = a.tensor();
  sort_routes(given, a.attribute(), selection, ids, routes, offsets, stream_of(&given));
}

MOEKERN_EXPORT(combine) {
  const DLTensor &rows = a.tensor(), *weights = a.optional_tensor(), &ids = a.tensor();
  combine(rows, weights, ids, a.tensor(), stream_of(&rows));
}

MOEKERN_EXPORT(activate) {
  const DLTensor& x = a.tensor();
  Experts experts;
  experts.activation = a.numbered<ActivationType>();
  experts.gate_layout = a.named<GateLayout>("gate_layout");
  for (const DLTensor** each : {&experts.alpha, &experts.beta, &experts.limit})
    *each = a.optional_tensor();
  activate(x, experts, a.tensor(), stream_of(&x));
}

MOEKERN_EXPORT(bgmv) {
  const DLTensor &x = a.tensor(), &matrices = a.tensor(), *weights = a.optional_tensor();
  const DLTensor &ids = a.tensor(), &adapters = a.tensor();
  bgmv(x, matrices, weights, ids, adapters, a.tensor(), stream_of(&x));
}

MOEKERN_EXPORT(peer_buffer_bytes) {
  const int64_t sizes[] = {a.attribute(), a.attribute(), a.attribute()};
  result = peer_buffer_bytes(sizes[0], sizes[1], sizes[2]);
}

MOEKERN_EXPORT(fused_tail) {
  Tail tail{a.optional_tensor(),
            a.optional_tensor(),
            a.optional_tensor(),
            a.optional_tensor(),
            a.optional_tensor(),
            a.optional_tensor(),
            tvm::ffi::StringToDLDataType(a.text()),
            a.attribute<float>(),
            a.attribute<float>(),
            read_quantizer(a)};
  for (void*& buffer : tail.peers.buffers) buffer = reinterpret_cast<void*>(a.attribute());
  for (int64_t* size : {&tail.peers.size, &tail.peers.rank, &tail.peers.bytes, &tail.peers.blocks})
    *size = a.attribute();
  tail.peers.timeout = a.attribute<double>();
  const TailOutputs outputs{
      a.optional_tensor(),
      a.optional_tensor(),
      a.optional_tensor(),
      {a.optional_tensor(), a.optional_tensor(), a.optional_tensor(), a.optional_tensor()}};
  fused_tail(tail, outputs, stream_of(tail.x));
}

MOEKERN_EXPORT(check_routing) {
  const DLTensor& logits = a.tensor();
  check(logits, read_routing(a));
}

MOEKERN_EXPORT(route) {
  const DLTensor& logits = a.tensor();
  const Routing routing = read_routing(a);
  const DLTensor &weights = a.tensor(), &indices = a.tensor();
  route(logits, routing, weights, indices, a.optional_tensor(), stream_of(&logits));
}

MOEKERN_EXPORT(encode) {
  const DLTensor& values = a.tensor();
  const Quantizer quantizer = read_quantizer(a);
  const Codes out{a.optional_tensor(), a.optional_tensor(), a.optional_tensor(),
                  a.optional_tensor()};
  encode(values, quantizer, out, stream_of(&values));
}

MOEKERN_EXPORT(decode) {
  const Codes codes = read_codes(a);
  decode(codes, a.tensor(), stream_of(codes.codes));
}

MOEKERN_EXPORT(pack) {
  const Codes codes = read_codes(a);
  const Weights out{a.optional_tensor(), a.optional_tensor(), a.optional_tensor(),
                    a.optional_tensor(), a.optional_tensor()};
  pack(codes, out, stream_of(codes.codes));
}

MOEKERN_EXPORT(dequantize) {
  const Weights weights = read_weights(a);
  dequantize(weights, a.tensor(), stream_of(weights.data));
}

}  // namespace moekern::bindings
