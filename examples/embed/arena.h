// Tensors and quantized weights for a program that has no tensor library.
#pragma once

#include <moekern/moekern.h>

#include <deque>
#include <random>

namespace mk = moekern;

constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kInt32{kDLInt, 32, 1}, kUint8{kDLUInt, 8, 1};

inline int64_t byte_size(const mk::TensorSpec& spec) {
  int64_t bytes = spec.dtype.bits / 8;
  for (int64_t size : spec.shape) bytes *= size;
  return bytes;
}

// The library allocates nothing; this owns every tensor of the program.
class Arena {
 public:
  const DLTensor* empty(const mk::TensorSpec& spec) {
    if (spec.shape.empty()) return nullptr;
    Buffer& buffer = buffers_.emplace_back(Buffer{spec.shape});
    buffer.words.resize(byte_size(spec) / sizeof(float) + 1);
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

template <class AnyArena>
mk::Weights quantize(AnyArena& arena, const DLTensor& dense, mk::Format format,
                     mk::Stream stream = nullptr) {
  const mk::Quantizer quantizer{format};
  const mk::QuantizedSpec encoded = mk::encoded_spec(dense, quantizer);
  mk::Codes codes{arena.empty(encoded.data), arena.empty(encoded.scales)};
  codes.global_scale = arena.empty(encoded.global_scale);
  codes.format = format, codes.columns = dense.shape[2];
  mk::encode(dense, quantizer, codes, stream);

  const mk::QuantizedSpec packed = mk::packed_spec(codes);
  mk::Weights weights{arena.empty(packed.data), arena.empty(packed.scales)};
  weights.scale_bounds = arena.empty(packed.scale_bounds);
  weights.format = format, weights.rows = dense.shape[1], weights.columns = dense.shape[2];
  mk::pack(codes, weights, stream);
  if (!weights.data) weights.data = codes.codes;  // eight-bit codes are used in place
  weights.global_scale = codes.global_scale;
  return weights;
}

template <class T = float>
const T* values(const DLTensor* tensor) {
  return static_cast<const T*>(tensor->data);
}
