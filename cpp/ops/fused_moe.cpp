#include <sstream>

#include "ops/layer.h"

namespace moekern {
namespace {

bool runs_no_expert(const LayerCall& call) { return call.routes() == 0 || call.experts() == 0; }

}  // namespace

void check(const Experts& experts) {
  Checker checker("Experts", Checker::kDescribe);
  check_experts(checker, experts);
}

int64_t workspace_size(const Batch& batch, const Experts& experts) {
  Checker check("fused_moe", Checker::kDescribe);
  return Layer(check, batch, experts).workspace().bytes();
}

std::string explain(const Batch& batch, const Experts& experts) {
  Checker check("fused_moe", Checker::kDescribe);
  const Layer layer(check, batch, experts);
  const Workspace& workspace = layer.workspace();
  const LayerCall call = layer.call(0, lesser<i64>(layer.tokens(), workspace.chunk_tokens()));
  if (runs_no_expert(call)) return "no expert runs: the output is zeros";
  std::ostringstream text;
  text << check.backend().explain(call, check.device_index()) << '\n';
  for (const Projection* p : {&call.fc1, &call.fc2}) {
    text << (p == &call.fc1 ? "fc1: " : "fc2: ") << name_of(p->weights.element())
         << " weights, multiplied in " << name_of(p->input.type) << '\n';
  }
  text << "workspace: " << workspace.bytes() << " bytes for " << call.tokens << " tokens at a time";
  return text.str();
}

void fused_moe(const Batch& batch, const Experts& experts, const DLTensor& out,
               const DLTensor& workspace, Stream stream) {
  Checker check("fused_moe", Checker::kRun);
  Layer layer(check, batch, experts);
  layer.attach(out, workspace);
  const int chunk = layer.workspace().chunk_tokens();
  for (i64 first = 0; first < layer.tokens(); first += chunk) {
    const LayerCall call = layer.call(first, lesser<i64>(layer.tokens() - first, chunk));
    if (layer.quantized_x().codes) {
      const Grid runs{1, call.tokens, ceil_div(call.hidden(), kSmallestGroup)};
      const View to{call.x.data, {0, call.x.stride[0], call.x.stride[1]}, call.x.type};
      check.run(DecodeJob{runs, layer.quantized_x(), to, int(first)}, stream, batch.pdl);
    }
    if (!runs_no_expert(call)) {
      check.run(call, stream, batch.pdl);
    } else if (call.stage == Stage::Fc1) {
      check.run(FillJob{{call.tokens, call.top_k, call.inner()}, call.intermediate, {}}, stream,
                batch.pdl);
    } else if (!call.out_rows) {
      check.run(FillJob{{call.tokens, call.hidden(), 1}, call.out, {}}, stream, batch.pdl);
    }
  }
}

int64_t tune(const Batch& sample, const Experts& experts, const DLTensor& out,
             const DLTensor& workspace, Stream stream) {
  // Successive calls take other tokens, and so other experts, which keeps weights out of the cache.
  constexpr int kMostCalls = 16;
  Checker check("tune", Checker::kRun);
  Layer layer(check, sample, experts);
  layer.attach(out, workspace);
  const int most = lesser<i64>(layer.tokens(), layer.workspace().chunk_tokens());
  if (runs_no_expert(layer.call(0, most))) return 0;
  int64_t tuning = 0;
  for (int size_class = 0; size_class < kSizeClasses && (1 << size_class) / 2 < most;
       ++size_class) {
    const int largest = lesser(1 << size_class, most);
    const int middle = lesser((1 << size_class) - (1 << size_class) / 4, most);
    std::vector<LayerCall> calls;
    const int windows = lesser<i64>(layer.tokens() / largest, kMostCalls);
    for (int i = 0; i < greater(windows, 2); ++i)
      calls.push_back(layer.call(i % windows * largest, i % 2 ? middle : largest));
    const i64 variant =
        check.backend().fastest_variant(calls, {check.device_index(), stream, sample.pdl});
    tuning |= variant << size_class * kVariantBits;
  }
  return tuning;
}

}  // namespace moekern
