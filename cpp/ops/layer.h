// A call of the layer, validated, with its types and its workspace chosen.
#pragma once

#include "ops/checker.h"
#include "ops/workspace.h"

namespace moekern {

Activation check_activation(Checker& check, const Experts& e, Axis experts);
ExpertIds check_ids(Checker& check, const char* name, const DLTensor* map);

// FC2 defines E, H and I.
LayerCall check_experts(Checker& check, const Experts& experts);

// A tuning holds a variant for each size class: up to 1 token, up to 2, up to 4, and so on.
constexpr int kSizeClasses = 63 / kVariantBits;

class Layer {
 public:
  Layer(Checker& check, const Batch& batch, const Experts& experts);

  i64 tokens() const { return tokens_; }
  const Workspace& workspace() const { return workspace_; }
  const CodeMatrix& quantized_x() const { return quantized_x_; }

  void attach(const DLTensor& out, const DLTensor& memory);

  // The device's work for a range of tokens that fits the workspace. A quantized x has to be
  // decoded into the call's x first.
  LayerCall call(i64 first, int count) const;

 private:
  Checker& check_;
  LayerCall call_;
  i64 tokens_, tuning_;
  Workspace workspace_;
  CodeMatrix quantized_x_;
};

}  // namespace moekern
