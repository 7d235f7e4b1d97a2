#include "ops/layer.h"

#include <algorithm>

#include "ops/dispatch.h"
#include "ops/lora.h"
#include "ops/weights.h"

namespace moekern {
namespace {

int parameters_of(ActivationType activation) {
#define X(name, value, gated, parameters, formula) \
  if (activation == ActivationType::name) return parameters;
  MOEKERN_ACTIVATIONS(X)
#undef X
  return kNoParameters;
}

void check_type(const Checker& check, ActivationType type) {
  const bool valid = has_name(type) && type != ActivationType::InvalidType;
  TVM_FFI_CHECK(valid, ValueError)
      << check.op() << "activation must be a valid ActivationType, got "
      << (has_name(type) ? name_of(type) : std::to_string(int(type)));
}

void check_rounding(const Checker& check, Format format, bool quantized_x, LayerCall& call) {
  const bool rounds_activations =
      std::count(std::begin(kActivationFormats), std::end(kActivationFormats), format);
  TVM_FFI_CHECK(rounds_activations, ValueError)
      << check.op()
      << R"(activation_quant must be "int8", "fp8", "mxfp8", "mxfp4" or "nvfp4", got )"
      << name_of(format);
  call.fc1.rounding = {quantized_x ? Format::Plain : format};
  call.fc2.rounding = {format};
  const bool is_mx = traits(format).scale_type == Element::E8M0;
  for (Projection* p : {&call.fc1, &call.fc2}) {
    // A static scale describes a rounding: without one it has nothing to say.
    if (!p->rounding) p->input_scale = {};
    if (is_mx)
      check.absent("a static input scale", p->input_scale.data, {"with ", name_of(format)});
  }
}

// Otherwise the activation has more to do, or has a gate and an up in different lanes.
bool suits_epilogue(const LayerCall& call) {
  return !call.weight_input && call.inner() % kPanelRows == 0 && !call.lora.indices &&
         call.stage == Stage::Whole;
}

void choose_types(LayerCall& call, bool cuda) {
  for (Projection* p : {&call.fc1, &call.fc2}) {
    p->input.type =
        operand_type(cuda, p->weights, p == &call.fc1 ? call.x.type : call.out.type, p->rounding);
  }
  // An expert's output may exceed fp16's range even when the weighted sum does not.
  call.fc2.output.type = call.out.type == Element::BF16 ? Element::BF16 : Element::F32;
  // Anything that needs a whole row takes its own pass.
  call.fused_activation = cuda && call.fc1.input.type == Element::BF16 &&
                          call.fc2.input.type == Element::BF16 && !call.fc2.rounding &&
                          suits_epilogue(call);
}

}  // namespace

Activation check_activation(Checker& check, const Experts& e, Axis experts) {
  check_type(check, e.activation);
  const char* name = name_of(e.activation);
  if (is_gated(e.activation)) {
    TVM_FFI_CHECK(has_name(e.gate_layout), ValueError)
        << check.op() << "gate_layout must be one of " << Choices<GateLayout>{} << " because "
        << name << " is gated";
  } else {
    TVM_FFI_CHECK(e.gate_layout == GateLayout::None, ValueError)
        << check.op() << "gate_layout cannot be used because " << name << " is not gated";
  }
  const auto parameter = [&](const char* label, const DLTensor* tensor, int bit) {
    if (!(parameters_of(e.activation) & bit)) check.absent(label, tensor, {"with ", name});
    return check.optional_floats(label, tensor, {experts});
  };
  Activation a{e.activation, e.gate_layout, parameter("alpha", e.alpha, kAlpha),
               parameter("beta", e.beta, kBeta), parameter("limit", e.limit, kLimit)};
  if (a.type == ActivationType::Swiglu && (a.alpha || a.beta || a.limit)) {
    a.type = ActivationType::SwigluBias;
  }
  return a;
}

ExpertIds check_ids(Checker& check, const char* name, const DLTensor* map) {
  if (!map) return {};
  const View view = check.exactly(kInt32, name, map, {{"ids"}});
  check.range({"the length of ", name}, map->shape[0], 1, INT32_MAX);
  return {view, u32(map->shape[0])};
}

LayerCall check_experts(Checker& check, const Experts& e) {
  check_type(check, e.activation);
  LayerCall call;
  const Matrix& fc2 = call.fc2.weights = check_weights(check, "fc2", e.fc2, {{"E"}, {"H"}, {"I"}});
  const bool gated = is_gated(e.activation);
  const Axis experts{"E", fc2.experts}, hidden{"H", fc2.rows};
  const Axis rows{gated ? "2*I" : "I", fc1_rows(e.activation, fc2.columns)};
  const Text why{" because ", name_of(e.activation), gated ? " is gated" : " is not gated"};
  call.fc1.weights = check_weights(check, "fc1", e.fc1, {experts, rows, hidden}, why);
  call.fc1.bias = check.optional_floats("fc1_bias", e.fc1_bias, {experts, rows}, why);
  call.fc2.bias = check.optional_floats("fc2_bias", e.fc2_bias, {experts, hidden});
  call.fc1.input_scale = check.optional_floats("fc1_input_scale", e.fc1_input_scale, {experts});
  call.fc2.input_scale = check.optional_floats("fc2_input_scale", e.fc2_input_scale, {experts});
  call.activation = check_activation(check, e, experts);
  call.weight_input = e.weight_input;
  return call;
}

Layer::Layer(Checker& check, const Batch& batch, const Experts& experts)
    : check_(check), call_(check_experts(check, experts)), tuning_(batch.tuning) {
  LayerCall& call = call_;
  const bool quantized = batch.quantized_x.format != Format::Plain;
  check.range("stage", int(batch.stage), 0, int(Stage::Fc2));
  call.stage = batch.stage;
  const bool second = call.stage == Stage::Fc2;
  if (!second) check.absent("slots", batch.slots, "except in the second stage");
  if (second) {
    check.absent("a quantized x", quantized ? &batch : nullptr, "in the second stage");
    const View h = check.floats("h", batch.x, {{"T*k"}, {"I", call.inner()}});
    call.intermediate = {h.data, {h.stride[0], 0, h.stride[1]}, h.type};
    call.x.type = call.out.type = check.float_type("dtype", batch.dtype);
    call.weight_input |= !batch.topk_weights;
  } else if (quantized) {
    check.absent("x", batch.x, "with a quantized x");
    const CodeMatrix& codes = quantized_x_ = check_codes(check, batch.quantized_x);
    const i64 shape[] = {codes.batches, codes.rows, codes.columns};
    check.shape("a quantized x", shape, 3, {{"", 1}, {"T"}, {"H", call.hidden()}});
    // It is decoded to the type that carries rounded values, or else to the one it stands for.
    call.out.type = check.float_type("the dtype of x", batch.dtype);
    const Element type = batch.activation_quant == Format::Plain ? call.out.type : Element::BF16;
    call.x = {nullptr, {i64(call.hidden()) * bytes_of(type), bytes_of(type)}, type};
  } else {
    call.x = check.floats("x", batch.x, {{"T"}, {"H", call.hidden()}});
    call.out.type = call.x.type;
  }
  tokens_ = quantized ? quantized_x_.rows : batch.x->shape[0];
  const Axis tokens{"T", tokens_};
  call.topk_indices = check.exactly(kInt32, "topk_indices", batch.topk_indices,
                                    {tokens, {"k", second ? 1 : kAnySize}});
  const Axis slots{"k", batch.topk_indices->shape[1]};
  check.range("k", slots.size, 0, kMaxTopK);
  if (!second || batch.topk_weights)
    call.topk_weights = check.floats("topk_weights", batch.topk_weights, {tokens, slots});
  if (batch.slots) call.out_rows = check.exactly(kInt32, "slots", batch.slots, {tokens});
  call.top_k = slots.size;
  call.ids = check_ids(check, "expert_map", batch.expert_map);
  check_lora(check, batch, tokens, call);
  check.range("tuning", tuning_, 0, INT64_MAX);
  call.batch_invariant = batch.batch_invariant;
  check_rounding(check, batch.activation_quant, quantized, call);
  choose_types(call, check.on_cuda());
  workspace_ = Workspace(call, tokens_, check.on_cuda(), quantized);
}

void Layer::attach(const DLTensor& out, const DLTensor& memory) {
  const Axis tokens{"T", tokens_}, hidden{"H", call_.hidden()};
  if (call_.stage == Stage::Whole) {
    call_.out = check_.exactly(storage_type(call_.out.type), "out", &out, {tokens, hidden});
  } else if (call_.stage == Stage::Fc1) {
    call_.intermediate =
        check_.floats("out", &out, {tokens, {"k", call_.top_k}, {"I", call_.inner()}});
  } else {
    call_.out = check_.floats("out", &out, {call_.out_rows ? Axis{"rows"} : tokens, hidden});
    call_.out_count = lesser<i64>(out.shape[0], INT32_MAX);
  }
  check_.written();
  u8* scratch = check_.exactly(kUint8, "workspace", &memory, {{"bytes"}}).data;
  check_.contiguous();
  check_.written();
  TVM_FFI_CHECK(memory.shape[0] >= workspace_.bytes(), ValueError)
      << check_.op() << "workspace must hold " << workspace_.bytes() << " bytes, got "
      << memory.shape[0];
  workspace_.assign(call_, scratch);
}

LayerCall Layer::call(i64 first, int count) const {
  LayerCall call = call_;
  call.tokens = count;
  for (View* view :
       {&call.topk_weights, &call.topk_indices, &call.lora.indices, &call.intermediate,
        call.out_rows ? &call.out_rows : &call.out, quantized_x_.codes ? nullptr : &call.x}) {
    if (view && *view) view->data = view->at(first);
  }
  int size_class = 0;
  while (1 << size_class < count) ++size_class;
  call.variant = tuning_ >> size_class * kVariantBits & (kVariants - 1);

  // The workspace was laid out for bf16, which takes more room, so that its size can be asked for
  // without a device.
  const auto suits_fp8 = [](const Projection& p) {
    return p.input.type == Element::BF16 && has_fp8_operand(p.weights, p.rounding);
  };
  if (suits_fp8(call.fc1) && suits_fp8(call.fc2) &&
      check_.backend().multiplies_fp8(check_.device_index())) {
    call.fc1.input.type = call.fc2.input.type = Element::E4M3;
    call.fused_activation = suits_epilogue(call);
  }
  return call;
}

}  // namespace moekern
