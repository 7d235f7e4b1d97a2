// A call of every op through the C++ interface, with each tensor in a heap block of its own size.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>

#include "arena.h"

constexpr DLDataType kBfloat16{kDLBfloat, 16, 1}, kFloat16{kDLFloat, 16, 1};

inline size_t bytes_of(const DLTensor& tensor) {
  size_t bytes = tensor.dtype.bits / 8;
  for (int i = 0; i < tensor.ndim; ++i) bytes *= tensor.shape[i];
  return bytes;
}

// It points into itself, so it cannot be moved.
class Call {
 public:
  std::string name;
  std::function<void()> run;
  // All that `run` passes, for a test to change.
  std::vector<const DLTensor**> tensors;
  std::vector<int64_t*> integers;
  std::vector<int*> enums;

  void poison(int byte) {
    for (const DLTensor* tensor : written_) std::memset(tensor->data, byte, bytes_of(*tensor));
  }

  std::string results() const {
    std::string bytes;
    for (const DLTensor* tensor : written_) {
      if (tensor != workspace_) bytes.append(values<char>(tensor), bytes_of(*tensor));
    }
    return bytes;
  }

  void layer(mk::Format format, mk::Format rounding, DLDataType dtype, int64_t tokens, bool lora) {
    auto& e = keep(mk::Experts{weights({kExperts, 2 * kInner, kHidden}, format, dtype),
                               weights({kExperts, kHidden, kInner}, format, dtype),
                               mk::ActivationType::SwigluBias, mk::GateLayout::UpGate,
                               floats({kExperts, 2 * kInner}), floats({kExperts, kHidden}, dtype)});
    e.limit = floats({kExperts});
    auto& b = keep(mk::Batch{floats({tokens, kHidden}, dtype), floats({tokens, kTopK}),
                             ids({tokens, kTopK}), rounding});
    if (lora) {
      b.lora = {floats({2, kExperts, 3, kHidden}), floats({2, kExperts, 2 * kInner, 3}),
                floats({2, kExperts, 5, kInner}), floats({2, kExperts, kHidden, 5}, dtype)};
      b.lora_indices = ids({tokens});
    }
    auto& out = keep(output({{tokens, kHidden}, dtype}));
    auto& workspace = keep(workspace_ = output({{mk::workspace_size(b, e)}, kUint8}));
    expose(e.fc1), expose(e.fc2);
    expose(e.fc1_bias, e.fc2_bias, e.alpha, e.limit, e.fc1_input_scale, e.activation, e.gate_layout,
           b.x, b.topk_weights, b.topk_indices, b.expert_map, b.activation_quant,
           b.quantized_x.format, b.tuning, b.lora.fc1_a, b.lora.fc1_b, b.lora.fc2_a, b.lora.fc2_b,
           b.lora_indices, b.stage, b.slots, out, workspace);
    run = [&] { mk::fused_moe(b, e, need(out), need(workspace)); };
  }

  void route(int64_t tokens) {
    auto& r = keep(mk::Routing{3, mk::Score::Sigmoid, true, floats({35})});
    r.n_group = 5, r.topk_group = 2;
    auto &logits = keep(floats({tokens, 35}, kBfloat16)),
         &weights = keep(output({{tokens, 3}, kFloat32})),
         &indices = keep(output({{tokens, 3}, kInt32})),
         &replay = keep(output({{tokens, 3}, {kDLInt, 16, 1}}));
    expose(logits, weights, indices, replay, r.top_k, r.score, r.bias, r.bias_on, r.n_group,
           r.topk_group, r.group_score);
    run = [&] { mk::route(need(logits), r, need(weights), need(indices), replay); };
  }

  void sort(int64_t tokens) {
    auto& s = keep(mk::Selection{ids({7})});
    auto& count = keep(kExperts);
    auto &given = keep(ids({tokens, kTopK})), &resolved = keep(output({{tokens, kTopK}, kInt32})),
         &routes = keep(output({{tokens * kTopK}, kInt32})),
         &offsets = keep(output({{kExperts + 1}, kInt32}));
    expose(given, count, s.expert_map, s.expert_mask, s.live_tokens, resolved, routes, offsets);
    run = [&] {
      mk::sort_routes(need(given), count, s, need(resolved), need(routes), need(offsets));
    };
  }

  void combine(int64_t tokens) {
    auto &rows = keep(floats({tokens * kTopK, kHidden}, kBfloat16)),
         &weights = keep(floats({tokens, kTopK})), &experts = keep(ids({tokens, kTopK})),
         &out = keep(output({{tokens, kHidden}, kFloat16}));
    expose(rows, weights, experts, out);
    run = [&] { mk::combine(need(rows), weights, need(experts), need(out)); };
  }

  void activate(int64_t tokens) {
    auto& e = keep(mk::Experts{{}, {}, mk::ActivationType::Situ, mk::GateLayout::Interleaved});
    auto &x = keep(floats({tokens, 2 * kInner})),
         &out = keep(output({{tokens, kInner}, kBfloat16}));
    expose(x, out, e.activation, e.gate_layout, e.alpha, e.limit);
    run = [&] { mk::activate(need(x), e, need(out)); };
  }

  void bgmv(int64_t tokens) {
    auto &x = keep(floats({tokens, kHidden})),
         &matrices = keep(floats({2, kExperts, kInner, kHidden}, kFloat16)),
         &weights = keep(floats({tokens, kTopK})), &experts = keep(ids({tokens, kTopK})),
         &adapters = keep(ids({tokens})), &out = keep(output({{tokens, kInner}, kFloat32}));
    expose(x, matrices, weights, experts, adapters, out);
    run = [&] {
      mk::bgmv(need(x), need(matrices), weights, need(experts), need(adapters), need(out));
    };
  }

  void encode(mk::Format format, int64_t tokens) {
    auto& q = keep(mk::Quantizer{format});
    if (format == mk::Format::Nvfp4) q.scale_layout = mk::ScaleLayout::SWIZZLED_128x4;
    q.symmetric = format != mk::Format::Int5;
    auto& x = keep(floats({2, tokens, kHidden}, kBfloat16));
    auto& codes = keep(codes_for(*x, q));
    expose(x), expose(q), expose(codes.codes, codes.scales, codes.zeros, codes.global_scale);
    run = [&] { mk::encode(need(x), q, codes); };
  }

  void decode(mk::Format format, int64_t tokens) {
    auto& codes = keep(encoded(format, tokens));
    auto& out = keep(output(mk::decoded_spec(codes)));
    expose(codes), expose(out);
    run = [&] { mk::decode(codes, need(out)); };
  }

  void pack(mk::Format format) {
    auto& codes = keep(encoded(format, kInner));
    const mk::QuantizedSpec spec = mk::packed_spec(codes);
    auto& w = keep(mk::Weights{output(spec.data), output(spec.scales), nullptr, nullptr,
                               output(spec.scale_bounds)});
    expose(codes), expose(w.data, w.scales, w.zeros, w.scale_bounds);
    run = [&] { mk::pack(codes, w); };
  }

  void dequantize(mk::Format format) {
    auto& w = keep(weights({2, kInner, kHidden}, format, kFloat32));
    auto& out = keep(output({{2, kInner, kHidden}, kFloat16}));
    expose(w), expose(out);
    run = [&] { mk::dequantize(w, need(out)); };
  }

  void tail(int64_t tokens) {
    auto& t = keep(mk::Tail{floats({tokens, kTopK, kHidden}, kBfloat16), floats({tokens, kTopK}),
                            ids({tokens, kTopK}), floats({tokens, kHidden}),
                            floats({tokens, kHidden}), floats({kHidden}), kBfloat16});
    t.quantizer = {mk::Format::Mxfp4, mk::kImplied, 1};
    t.quantizer.scale_layout = mk::ScaleLayout::SWIZZLED_8x4;
    const mk::TensorSpec rows{{tokens, kHidden}, kBfloat16};
    auto& o = keep(mk::TailOutputs{output(rows), output(rows), output(rows),
                                   codes_for(*floats({1, tokens, kHidden}), t.quantizer)});
    expose(t.x, t.topk_weights, t.ids, t.shared, t.residual, t.gamma, t.peers.size, t.peers.blocks,
           o.total, o.residual, o.norm, o.codes.codes, o.codes.scales, o.codes.global_scale);
    expose(t.quantizer);
    run = [&] { mk::fused_tail(t, o); };
  }

 private:
  static constexpr int64_t kExperts = 3, kTopK = 2, kHidden = 150, kInner = 37;

  static const DLTensor& need(const DLTensor* tensor) {
    if (!tensor) throw std::invalid_argument("a reference cannot be null");
    return *tensor;
  }

  template <class T>
  T& keep(T value) {
    return *static_cast<T*>(kept_.emplace_back(std::make_shared<T>(value)).get());
  }

  // The arena leaves room after a tensor, where a sanitizer would see no overrun.
  const DLTensor* exact(const DLTensor* tensor) {
    if (!tensor) return nullptr;
    DLTensor& copy = keep(*tensor);
    copy.data = kept_.emplace_back(std::malloc(bytes_of(copy)), std::free).get();
    std::memcpy(copy.data, tensor->data, bytes_of(copy));
    return &copy;
  }

  const DLTensor* output(const mk::TensorSpec& spec) {
    const DLTensor* tensor = exact(arena_.empty(spec));
    if (tensor) written_.push_back(tensor);
    return tensor;
  }

  const DLTensor* floats(std::vector<int64_t> shape, DLDataType dtype = kFloat32) {
    const DLTensor *from = arena_.random(shape, 0.3f), *to = exact(arena_.empty({shape, dtype}));
    int64_t flat[] = {int64_t(bytes_of(*from) / sizeof(float)), 1};
    mk::activate({from->data, from->device, 2, kFloat32, flat},
                 {{}, {}, mk::ActivationType::Identity}, {to->data, to->device, 2, dtype, flat});
    return to;
  }

  const DLTensor* ids(std::vector<int64_t> shape) {
    constexpr int kIds[] = {1, 0, 2, -1, 1, 1, 0, kExperts, INT32_MIN, 2, INT32_MAX};
    const DLTensor* tensor = exact(arena_.empty({shape, kInt32}));
    for (size_t i = 0; i < bytes_of(*tensor) / sizeof(int); ++i)
      static_cast<int*>(tensor->data)[i] = kIds[i % std::size(kIds)];
    return tensor;
  }

  mk::Weights weights(std::vector<int64_t> shape, mk::Format format, DLDataType dtype) {
    if (format == mk::Format::Plain) return {floats(shape, dtype)};
    mk::Weights w = quantize(arena_, *floats(shape), format);
    for (auto* part : {&w.data, &w.scales, &w.global_scale, &w.scale_bounds}) *part = exact(*part);
    return w;
  }

  mk::Codes codes_for(const DLTensor& x, const mk::Quantizer& q) {
    const mk::QuantizedSpec s = mk::encoded_spec(x, q);
    return {output(s.data),         output(s.scales), output(s.zeros),
            output(s.global_scale), q.format,         x.shape[2]};
  }

  mk::Codes encoded(mk::Format format, int64_t rows) {
    const DLTensor* x = floats({2, rows, kHidden});
    const mk::Codes codes = codes_for(*x, {format});
    mk::encode(*x, {format}, codes);
    written_.clear();
    return codes;
  }

  void expose(const DLTensor*& tensor) { tensors.push_back(&tensor); }
  void expose(int64_t& integer) { integers.push_back(&integer); }
  template <class Enum>
  std::enable_if_t<std::is_enum_v<Enum>> expose(Enum& value) {
    enums.push_back(reinterpret_cast<int*>(&value));
  }
  void expose(mk::Weights& w) {
    expose(w.data, w.scales, w.zeros, w.global_scale, w.scale_bounds, w.format, w.rows, w.columns);
  }
  void expose(mk::Codes& c) {
    expose(c.codes, c.scales, c.zeros, c.global_scale, c.format, c.columns, c.group_size,
           c.scale_layout);
  }
  void expose(mk::Quantizer& q) {
    expose(q.format, q.group_size, q.block_rows, q.scale_rule, q.scale_layout, q.global_scale);
  }
  template <class First, class Second, class... Rest>
  void expose(First& first, Second& second, Rest&... rest) {
    expose(first), expose(second), (expose(rest), ...);
  }

  Arena arena_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<const DLTensor*> written_;
  const DLTensor* workspace_ = nullptr;
};
