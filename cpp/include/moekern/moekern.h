// The C++ interface. Ops allocate nothing, never synchronise and run on the given CUDA stream,
// which CPU tensors ignore. Bad arguments throw a std::exception that names the cause.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <string>
#include <vector>

#include "moekern/enums.h"
#include "moekern/thread_pool.h"

#pragma GCC visibility push(default)
namespace moekern {

using Stream = void*;  // a cudaStream_t

// One projection of every expert: E matrices of N outputs by K inputs. Plain weights need only
// `data`, as [E, N, K]. Quantized ones are what `pack` wrote.
struct Weights {
  const DLTensor* data = nullptr;
  const DLTensor* scales = nullptr;
  const DLTensor* zeros = nullptr;         // uint8 zero points, or floating-point offsets
  const DLTensor* global_scale = nullptr;  // float32 [E], or [E, 2] for two halves of the rows
  const DLTensor* scale_bounds = nullptr;  // float32 [E]
  Format format = Format::Plain;
  int64_t rows = 0, columns = 0;  // N and K
};

struct Experts {
  Weights fc1, fc2;
  ActivationType activation = ActivationType::InvalidType;
  GateLayout gate_layout = GateLayout::None;
  const DLTensor *fc1_bias = nullptr, *fc2_bias = nullptr;
  const DLTensor *alpha = nullptr, *beta = nullptr, *limit = nullptr;     // [E]
  const DLTensor *fc1_input_scale = nullptr, *fc2_input_scale = nullptr;  // [E], static
  bool weight_input = false;  // the routing weight scales an expert's input, not its output
};

// For a group size or a number of rows: all of them, or what the format or the shapes imply.
constexpr int64_t kWhole = -1, kImplied = 0;

// Quantized values as checkpoints hold them: row-major [B, N, K], lowest bits first.
struct Codes {
  const DLTensor* codes = nullptr;
  const DLTensor* scales = nullptr;  // [B, N or fewer, groups], or swizzled [B, bytes]
  const DLTensor* zeros = nullptr;   // shaped like `scales`; uint8 zero points or float offsets
  const DLTensor* global_scale = nullptr;  // float32 [B], [B, 2], or [B, N] for one per row
  Format format = Format::Plain;
  int64_t columns = kImplied, group_size = kImplied;
  ScaleLayout scale_layout = ScaleLayout::LINEAR;
};

// Low-rank adapters: each A is [adapters, E, R, inputs] and each B [adapters, E, outputs, R]. FC1's
// A may have 2R rows, the gate's and then the up projection's.
struct Lora {
  const DLTensor *fc1_a = nullptr, *fc1_b = nullptr, *fc2_a = nullptr, *fc2_b = nullptr;
};

struct Batch {
  const DLTensor *x = nullptr, *topk_weights = nullptr, *topk_indices = nullptr;
  Format activation_quant = Format::Plain;
  // In place of x, if it has a format: [1, T, H], and the type that it stands for.
  Codes quantized_x;
  DLDataType dtype{};
  const DLTensor* expert_map = nullptr;  // int32 [ids]: the expert of each id, or -1
  bool batch_invariant = true;  // false lets a GPU split K, so that bits depend on the batch size
  bool pdl = true;              // whether a GPU's kernels may start before those ahead of them end
  int64_t tuning = 0;           // from `tune`
  Lora lora;
  const DLTensor* lora_indices = nullptr;  // int32 [T]; any outside the adapters means none
  // Fc1 writes [T, k, I]. Fc2 takes each route as a token: x is [T * k, I], `dtype` that of the
  // layer's x, and k is 1. Without `topk_weights` its rows are not weighted.
  Stage stage = Stage::Whole;
  const DLTensor* slots = nullptr;  // for Fc2, int32 [T * k]: each route's row of `out`
};

// These three look at shapes, types and alignment only, so `data` may be null.
void check(const Experts& experts);
int64_t workspace_size(const Batch& batch, const Experts& experts);
std::string explain(const Batch& batch, const Experts& experts);

void fused_moe(const Batch& batch, const Experts& experts, const DLTensor& out,
               const DLTensor& workspace, Stream stream = nullptr);

// Times a GPU's plans on the first 1, 2, 4 ... tokens of a sample, and returns the value for
// `Batch::tuning` that picks the fastest. No plan changes a bit of the result. This alone waits for
// the stream. `out` and `workspace` are scratch memory, of the sizes that `fused_moe` needs.
int64_t tune(const Batch& sample, const Experts& experts, const DLTensor& out,
             const DLTensor& workspace, Stream stream = nullptr);

// Gives each route's expert or -1, int32 [T, k]; the routes by expert, [T * k]; and where each
// expert's begin, [E + 1]. All three options are int32, and the last has one element.
struct Selection {
  const DLTensor *expert_map = nullptr, *expert_mask = nullptr, *live_tokens = nullptr;
};
void sort_routes(const DLTensor& topk_indices, int64_t experts, const Selection& selection,
                 const DLTensor& ids, const DLTensor& routes, const DLTensor& offsets,
                 Stream stream = nullptr);

// Adds [T * k, H] to [T, H], without the rows whose id is negative. The weights are optional.
void combine(const DLTensor& rows, const DLTensor* topk_weights, const DLTensor& ids,
             const DLTensor& out, Stream stream = nullptr);

// [rows, I or 2 * I] to [rows, I]. Of `experts` it reads the activation, with parameters of [1].
void activate(const DLTensor& x, const Experts& experts, const DLTensor& out,
              Stream stream = nullptr);

// Multiplies x, [T, C] or [T, k, C], by matrices of [adapters, E, N, C]. `out` is [T, k, N], or
// with weights their sum, [T, N].
void bgmv(const DLTensor& x, const DLTensor& matrices, const DLTensor* topk_weights,
          const DLTensor& topk_indices, const DLTensor& lora_indices, const DLTensor& out,
          Stream stream = nullptr);

struct Routing {
  int64_t top_k = 0;
  Score score = Score::Softmax;
  bool renormalize = true;
  const DLTensor* bias = nullptr;  // [E]; changes the selection, never the weights
  BiasTarget bias_on = BiasTarget::Score;
  int64_t n_group = 1, topk_group = 1;
  GroupScore group_score = GroupScore::Top2;
  float scale = 1;
};

void check(const DLTensor& logits, const Routing& routing);
void route(const DLTensor& logits, const Routing& routing, const DLTensor& topk_weights,
           const DLTensor& topk_indices, const DLTensor* routing_replay_out = nullptr,
           Stream stream = nullptr);

// The shape and type of a tensor for the caller to allocate; an empty shape means none.
struct TensorSpec {
  std::vector<int64_t> shape;
  DLDataType dtype{};
};

struct Quantizer {
  Format format = Format::Plain;
  int64_t group_size = kImplied;
  int64_t block_rows = kImplied;  // rows that share an FP8 scale: 1, 128 or all
  bool symmetric = true;
  bool per_token = false;  // NVFP4: a global scale for each row
  ScaleRule scale_rule = ScaleRule::Floor;
  ScaleLayout scale_layout = ScaleLayout::LINEAR;
  const DLTensor* global_scale = nullptr;  // NVFP4: [B], to use in place of a measured one
};

// What to allocate for a `Codes` or for a `Weights`.
struct QuantizedSpec {
  TensorSpec data, scales, zeros, global_scale, scale_bounds;
};

// Floating point [B, N, K] to codes, and back to any floating-point type.
QuantizedSpec encoded_spec(const DLTensor& values, const Quantizer& quantizer);
void encode(const DLTensor& values, const Quantizer& quantizer, const Codes& out,
            Stream stream = nullptr);
TensorSpec decoded_spec(const Codes& codes);
void decode(const Codes& codes, const DLTensor& out, Stream stream = nullptr);

// Codes to the layout that the kernels read. Eight-bit codes and the global scale are used in
// place, so their specs are empty and `out` takes the tensors of `codes`.
QuantizedSpec packed_spec(const Codes& codes);
void pack(const Codes& codes, const Weights& out, Stream stream = nullptr);

// The values that the weights stand for, into [E, N, K].
void dequantize(const Weights& weights, const DLTensor& out, Stream stream = nullptr);

// Memory on GPUs that all ranks can write to: one buffer of each, zeroed before its first use. The
// first int32 of a buffer is 0, or 1 after a time-out, or 2 once ranks have disagreed on a shape.
// From then on results are NaN. Every rank makes the same calls, with the same sizes here.
struct Peers {
  void* buffers[8] = {};
  int64_t size = 1, rank = 0;
  int64_t bytes = 0, blocks = 0;  // of each buffer, and of each rank's kernel
  double timeout = 10;            // seconds
};

// For rows of up to `row_bytes`.
int64_t peer_buffer_bytes(int64_t ranks, int64_t blocks, int64_t row_bytes);

// total = the sum over ranks of (x + shared); then + residual; then RMSNorm; then quantization.
// Each step rounds to `dtype`, and all but the first are optional.
struct Tail {
  const DLTensor* x = nullptr;                             // [T, H], or [T, k, H] to add up
  const DLTensor *topk_weights = nullptr, *ids = nullptr;  // [T, k]; a negative id skips its row
  const DLTensor *shared = nullptr, *residual = nullptr, *gamma = nullptr;
  DLDataType dtype{};
  float eps = 1e-6f, gamma_offset = 0;
  Quantizer quantizer;  // no scale may be measured across tokens
  Peers peers;
};

// Each is optional. `codes` are as from `encode` for [1, T, H], without a global scale that was
// given.
struct TailOutputs {
  const DLTensor *total = nullptr, *residual = nullptr, *norm = nullptr;
  Codes codes;
};

void fused_tail(const Tail& tail, const TailOutputs& outputs, Stream stream = nullptr);

// 0 restores the default: OpenMP's setting if the process uses OpenMP, else its CPU affinity.
// A pool from `set_thread_pool` has its own size.
void set_num_threads(int threads);

struct Support {
  std::string device, format, activation_quant, dtype;
  std::string operand;  // the type that the GEMMs multiply in
};

struct Capabilities {
  std::string version, cpu_isa;
  int cpu_threads = 0;
  std::vector<std::string> cuda_devices;
  std::string cuda_error;  // why there are none
  std::vector<Support> support;
};

Capabilities capabilities();

// For every kind of device, whether or not this machine has one.
std::vector<Support> support_table();

}  // namespace moekern
#pragma GCC visibility pop
