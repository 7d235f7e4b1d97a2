// Quantizes, routes and runs a layer from C++, with no Python, and checks the result.
#include <moekern/moekern.h>

#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

namespace mk = moekern;

constexpr int64_t kTokens = 5, kExperts = 4, kTopK = 2, kHidden = 256, kInner = 128;
constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kInt32{kDLInt, 32, 1}, kUint8{kDLUInt, 8, 1};

// The library allocates nothing; this owns every tensor of the program.
class Arena {
 public:
  const DLTensor* empty(const mk::TensorSpec& spec) {
    if (spec.shape.empty()) return nullptr;
    Buffer& buffer = buffers_.emplace_back(Buffer{spec.shape});
    int64_t bytes = spec.dtype.bits / 8;
    for (int64_t size : spec.shape) bytes *= size;
    buffer.words.resize(bytes / sizeof(float) + 1);
    buffer.tensor = {
        buffer.words.data(), {kDLCPU, 0}, int(spec.shape.size()), spec.dtype, buffer.shape.data()};
    return &buffer.tensor;
  }

  const DLTensor* random(std::vector<int64_t> shape, float deviation) {
    const DLTensor* tensor = empty({shape, kFloat32});
    for (float& value : buffers_.back().words)
      value = std::normal_distribution<float>(0, deviation)(generator_);
    return tensor;
  }

 private:
  struct Buffer {
    std::vector<int64_t> shape;
    std::vector<float> words;
    DLTensor tensor;
  };

  std::deque<Buffer> buffers_;
  std::mt19937 generator_;
};

mk::Weights quantize_int4(Arena& arena, const DLTensor& dense) {
  const mk::Quantizer quantizer{mk::Format::Int4};
  const mk::QuantizedSpec encoded = mk::encoded_spec(dense, quantizer);
  mk::Codes codes{arena.empty(encoded.data), arena.empty(encoded.scales)};
  codes.format = quantizer.format;
  mk::encode(dense, quantizer, codes);

  const mk::QuantizedSpec packed = mk::packed_spec(codes);
  mk::Weights weights{arena.empty(packed.data), arena.empty(packed.scales)};
  weights.scale_bounds = arena.empty(packed.scale_bounds);
  weights.format = quantizer.format, weights.rows = dense.shape[1],
  weights.columns = dense.shape[2];
  mk::pack(codes, weights);
  return weights;
}

template <class T = float>
const T* values(const DLTensor* tensor) {
  return static_cast<const T*>(tensor->data);
}

template <class T>
double dot(const float* row, const T* vector, int size) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += double(row[i]) * vector[i];
  return sum;
}

// The largest relative error of any token, against the formula in double precision.
double worst_error(const mk::Batch& batch, const float* fc1, const float* fc2, const float* out) {
  double worst = 0;
  for (int token = 0; token < kTokens; ++token) {
    const float* x = values(batch.x) + token * kHidden;
    std::vector<double> h(kInner), y(kHidden);
    for (int route = token * kTopK; route < (token + 1) * kTopK; ++route) {
      const int expert = values<int>(batch.topk_indices)[route];
      for (int i = 0; i < kInner; ++i) {
        const float* gate_row = fc1 + (expert * 2 * kInner + i) * kHidden;
        const double gate = dot(gate_row, x, kHidden),
                     up = dot(gate_row + kInner * kHidden, x, kHidden);
        h[i] = gate / (1 + std::exp(-gate)) * up;
      }
      for (int i = 0; i < kHidden; ++i) {
        y[i] += values(batch.topk_weights)[route] *
                dot(fc2 + (expert * kHidden + i) * kInner, h.data(), kInner);
      }
    }
    double difference = 0, norm = 0;
    for (int i = 0; i < kHidden; ++i)
      difference += std::pow(out[token * kHidden + i] - y[i], 2), norm += y[i] * y[i];
    if (const double error = std::sqrt(difference / norm); !(error <= worst) && !std::isnan(worst))
      worst = error;
  }
  return worst;
}

int main() {
  Arena arena;
  const DLTensor* fc1 = arena.random({kExperts, 2 * kInner, kHidden}, 0.06f);
  const DLTensor* fc2 = arena.random({kExperts, kHidden, kInner}, 0.09f);
  const mk::Experts experts{quantize_int4(arena, *fc1), quantize_int4(arena, *fc2),
                            mk::ActivationType::Swiglu, mk::GateLayout::GateUp};

  const mk::Batch batch{arena.random({kTokens, kHidden}, 1),
                        arena.empty({{kTokens, kTopK}, kFloat32}),
                        arena.empty({{kTokens, kTopK}, kInt32})};
  mk::route(*arena.random({kTokens, kExperts}, 1), {kTopK}, *batch.topk_weights,
            *batch.topk_indices);

  const DLTensor* out = arena.empty({{kTokens, kHidden}, kFloat32});
  const DLTensor* workspace = arena.empty({{mk::workspace_size(batch, experts)}, kUint8});
  mk::fused_moe(batch, experts, *out, *workspace);

  mk::dequantize(experts.fc1, *fc1);
  mk::dequantize(experts.fc2, *fc2);
  const double error = worst_error(batch, values(fc1), values(fc2), values(out));
  std::printf("%s\nrelative error: %.1e\n", mk::explain(batch, experts).c_str(), error);
  return error < 1e-5 ? 0 : 1;
}
