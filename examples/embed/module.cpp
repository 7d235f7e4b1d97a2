// Loads the library as a TVM-FFI module, without linking to it, and routes one token.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>

int main() {
  const tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(MOEKERN_LIBRARY);
  const tvm::ffi::Function route = library->GetFunction("route").value();

  float logits[] = {0, 3, 1, 2}, weights[2];
  int32_t ids[2];
  int64_t experts[] = {1, 4}, slots[] = {1, 2};
  DLTensor input{logits, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, experts};
  DLTensor topk_weights{weights, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, slots};
  DLTensor topk_indices{ids, {kDLCPU, 0}, 2, {kDLInt, 32, 1}, slots};

  route(&input, /*bias*/ nullptr, /*top_k*/ 2, "softmax", /*renormalize*/ true, /*bias_on*/ "score",
        /*n_group*/ 1, /*topk_group*/ 1, "top2", /*scale*/ 1.0, &topk_weights, &topk_indices,
        /*routing_replay_out*/ nullptr);
  std::printf("experts %d and %d, with weights %.2f and %.2f\n", ids[0], ids[1], weights[0],
              weights[1]);
  return ids[0] == 1 && ids[1] == 3 ? 0 : 1;
}
