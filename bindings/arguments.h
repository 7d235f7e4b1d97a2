// Reads the structs of the C++ interface from TVM-FFI arguments. Tensors are taken in order, and so
// are attributes, wherever they stand among the tensors. python/moekern/signatures.py lists both.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/string.h>

#include <string>

#include "core/names.h"
#include "moekern/moekern.h"

namespace moekern::bindings {

class Arguments {
 public:
  Arguments(const char* op, const TVMFFIAny* values, int count)
      : op_(op), values_(reinterpret_cast<const tvm::ffi::AnyView*>(values)), count_(count) {}

  const DLTensor* tensor_or_none() {
    const tvm::ffi::AnyView value = next(next_tensor_, true);
    return value == nullptr ? nullptr : value.cast<DLTensor*>();
  }

  // XLA has no absent operand, so uint8[0] also stands for None.
  const DLTensor* optional_tensor() {
    const DLTensor* t = tensor_or_none();
    const bool placeholder =
        t && t->ndim == 1 && t->shape[0] == 0 && t->dtype.code == kDLUInt && t->dtype.bits == 8;
    return placeholder ? nullptr : t;
  }

  const DLTensor& tensor() {
    const DLTensor* t = tensor_or_none();
    TVM_FFI_CHECK(t, TypeError) << op_ << ": argument " << next_tensor_ << " is required";
    return *t;
  }

  template <class T = int64_t>
  T attribute() {
    return next(next_attribute_, false).cast<T>();
  }

  // A string, or an array of its bytes, which is how JAX passes long ones.
  std::string text() {
    const tvm::ffi::AnyView value = next(next_attribute_, false);
    if (value.type_index() != kTVMFFIArray) return value.cast<std::string>();
    std::string bytes;
    for (int64_t byte : value.cast<tvm::ffi::Array<int64_t>>()) bytes += char(byte);
    return bytes;
  }

  template <class Enum>
  Enum numbered() {
    const int64_t number = attribute();
    return Enum(number == int(number) ? number : -1);
  }

  // An empty name gives the enum's first value if that has no name, as Format::Plain has none.
  template <class Enum>
  Enum named(const char* option) {
    const std::string text = this->text();
    if (text.empty() && !has_name(Enum{})) return Enum{};
    for (const auto& entry : Names<Enum>::kAll) {
      if (text == entry.text) return entry.value;
    }
    TVM_FFI_THROW(ValueError) << op_ << ": " << option << " must be one of " << Choices<Enum>{}
                              << ", got \"" << text << '"';
    return {};
  }

 private:
  tvm::ffi::AnyView next(int& cursor, bool tensor) {
    for (; cursor < count_; ++cursor) {
      const int type = values_[cursor].type_index();
      const bool is_tensor =
          type == kTVMFFINone || type == kTVMFFIDLTensorPtr || type == kTVMFFITensor;
      if (is_tensor == tensor) return values_[cursor++];
    }
    TVM_FFI_THROW(TypeError) << op_ << ": too few " << (tensor ? "tensors" : "attributes")
                             << " among " << count_ << " arguments";
    return {};
  }

  const char* op_;
  const tvm::ffi::AnyView* values_;
  int count_, next_tensor_ = 0, next_attribute_ = 0;
};

// Braces evaluate from left to right, so these read in the order of the structs' fields.

inline Weights read_weights(Arguments& a) {
  return {a.optional_tensor(), a.optional_tensor(),       a.optional_tensor(), a.optional_tensor(),
          a.optional_tensor(), a.named<Format>("format"), a.attribute(),       a.attribute()};
}

inline Experts read_experts(Arguments& a) {
  return {read_weights(a),
          read_weights(a),
          a.numbered<ActivationType>(),
          a.named<GateLayout>("gate_layout"),
          a.optional_tensor(),
          a.optional_tensor(),
          a.optional_tensor(),
          a.optional_tensor(),
          a.optional_tensor(),
          a.optional_tensor(),
          a.optional_tensor(),
          a.attribute<bool>()};
}

inline Codes read_codes(Arguments& a) {
  return {a.optional_tensor(), a.optional_tensor(),       a.optional_tensor(),
          a.optional_tensor(), a.named<Format>("format"), a.attribute(),
          a.attribute(),       a.numbered<ScaleLayout>()};
}

inline Batch read_batch(Arguments& a) {
  // x comes as codes; without a format they are x itself.
  Batch batch;
  const Codes x = read_codes(a);
  const std::string dtype = a.text();
  if (!dtype.empty()) batch.dtype = tvm::ffi::StringToDLDataType(dtype);
  if (x.format == Format::Plain) {
    TVM_FFI_CHECK(!x.scales && !x.zeros && !x.global_scale, ValueError)
        << "fused_moe: scales of x cannot be used without a format";
    batch.x = x.codes;
  } else {
    batch.quantized_x = x;
  }
  batch.topk_weights = a.optional_tensor();
  batch.topk_indices = a.optional_tensor();
  batch.expert_map = a.optional_tensor();
  batch.activation_quant = a.named<Format>("activation_quant");
  batch.batch_invariant = a.attribute<bool>();
  batch.pdl = a.attribute<bool>();
  batch.tuning = a.attribute();
  batch.lora = {a.optional_tensor(), a.optional_tensor(), a.optional_tensor(), a.optional_tensor()};
  batch.lora_indices = a.optional_tensor();
  batch.slots = a.optional_tensor();
  batch.stage = a.numbered<Stage>();
  return batch;
}

inline Routing read_routing(Arguments& a) {
  return {a.attribute(),
          a.named<Score>("score"),
          a.attribute<bool>(),
          a.optional_tensor(),
          a.named<BiasTarget>("bias_on"),
          a.attribute(),
          a.attribute(),
          a.named<GroupScore>("group_score"),
          a.attribute<float>()};
}

inline Quantizer read_quantizer(Arguments& a) {
  return {a.named<Format>("format"), a.attribute(),       a.attribute(),
          a.attribute<bool>(),       a.attribute<bool>(), a.named<ScaleRule>("scale_rule"),
          a.numbered<ScaleLayout>(), a.optional_tensor()};
}

}  // namespace moekern::bindings
