#include "ops/lora.h"

namespace moekern {
namespace {

Adapters check_adapters(Checker& check, const char* name, const DLTensor* tensor, Axes axes,
                        Text why = {}) {
  Adapters m{check.floats(name, tensor, axes, why)};
  const int64_t* shape = tensor->shape;
  check.range({"the number of adapters in ", name}, shape[0], 0, INT32_MAX);
  check.range({"the number of experts in ", name}, shape[1], 0, kMaxExperts);
  check.range({"the number of rows in ", name}, shape[2], 1, 2 * kMaxWidth);
  check.range({"the number of columns in ", name}, shape[3], 1, kMaxWidth);
  m.adapters = shape[0], m.experts = shape[1], m.rows = shape[2], m.columns = shape[3];
  m.column_stride = (tensor->strides ? tensor->strides[3] : 1) * bytes_of(m.values.type);
  return m;
}

}  // namespace

void check_lora(Checker& check, const Batch& batch, Axis tokens, LayerCall& call) {
  const Lora& given = batch.lora;
  if (!given.fc1_a && !given.fc1_b && !given.fc2_a && !given.fc2_b) {
    check.absent("lora_indices", batch.lora_indices, "without lora");
    return;
  }
  if (batch.stage != Stage::Whole) check.absent("lora", &given, "with a single stage");
  LayerAdapters& lora = call.lora;
  const bool gated = call.activation.gated();
  const Axis experts{"E", call.experts()}, hidden{"H", call.hidden()};
  lora.fc1_b =
      check_adapters(check, "lora.fc1_b", given.fc1_b,
                     {{"adapters"}, experts, {gated ? "2*I" : "I", call.fc1.weights.rows}, {"R"}});
  const Axis adapters{"adapters", lora.fc1_b.adapters};
  const int rank = lora.fc1_b.columns;
  const bool two =
      gated && given.fc1_a && given.fc1_a->ndim == 4 && given.fc1_a->shape[2] == 2 * rank;
  lora.fc1_a =
      check_adapters(check, "lora.fc1_a", given.fc1_a,
                     {adapters, experts, {two ? "2*R" : "R", two ? 2 * rank : rank}, hidden},
                     gated ? ", or have 2*R rows" : "");
  const Adapters& fc2_b = lora.fc2_b =
      check_adapters(check, "lora.fc2_b", given.fc2_b, {adapters, experts, hidden, {"R"}});
  lora.fc2_a = check_adapters(check, "lora.fc2_a", given.fc2_a,
                              {adapters, experts, {"R", fc2_b.columns}, {"I", call.inner()}});
  check.range("the rank of lora", greater(rank, fc2_b.columns), 1, kMaxLoraRank);
  lora.indices = check.exactly(kInt32, "lora_indices", batch.lora_indices, {tokens});
}

void bgmv(const DLTensor& x, const DLTensor& matrices, const DLTensor* topk_weights,
          const DLTensor& topk_indices, const DLTensor& lora_indices, const DLTensor& out,
          Stream stream) {
  Checker check("bgmv_moe", Checker::kRun);
  BgmvCall call{
      check_adapters(check, "the adapters", &matrices, {{"adapters"}, {"E"}, {"N"}, {"C"}})};
  call.topk_indices = check.exactly(kInt32, "topk_indices", &topk_indices, {{"T"}, {"k"}});
  const Axis tokens{"T", topk_indices.shape[0]}, slots{"k", topk_indices.shape[1]};
  const Axis rows{"N", call.matrices.rows}, columns{"C", call.matrices.columns};
  check.range("k", slots.size, 0, kMaxTopK);
  check.range("T", tokens.size, 0, INT32_MAX / greater<i64>(slots.size, 1));
  call.tokens = tokens.size, call.top_k = slots.size, call.sums = topk_weights;
  call.lora_indices = check.exactly(kInt32, "lora_indices", &lora_indices, {tokens});
  call.topk_weights = check.optional_floats("topk_weights", topk_weights, {tokens, slots});
  const auto by_route = [&](const char* name, const DLTensor& tensor, bool has_slots, Axis last) {
    if (has_slots) return check.floats(name, &tensor, {tokens, slots, last});
    const View view = check.floats(name, &tensor, {tokens, last});
    return View{view.data, {view.stride[0], 0, view.stride[1]}, view.type};
  };
  call.x = by_route("x", x, x.ndim == 3, columns);
  call.out = by_route("out", out, !call.sums, rows);
  check.written();
  if (call.tokens > 0 && (call.sums || call.top_k > 0)) check.run(call, stream);
}

}  // namespace moekern
