// Low-rank adapters, and their products with one vector at a time.
#pragma once

#include "core/activation.h"
#include "core/ids.h"

namespace moekern {

constexpr int kMaxLoraRank = 128;

struct SmallMatrix {
  View values;  // [row][column]
  int rows, columns;

  MOEKERN_INLINE SmallMatrix slice(int first, int count) const {
    return {{values.at(first), {values.stride[0], values.stride[1]}, values.type}, count, columns};
  }
};

// A matrix for each adapter and expert.
struct Adapters {
  View values;  // [adapter][expert][row]
  i64 column_stride = 0;
  int adapters = 0, experts = 0, rows = 0, columns = 0;

  MOEKERN_INLINE bool has(u32 adapter) const { return adapter < u32(adapters); }
  MOEKERN_INLINE SmallMatrix at(int adapter, int expert) const {
    return {{values.at(adapter, expert), {values.stride[2], column_stride}, values.type},
            rows,
            columns};
  }
};

// Routes that share an expert and an adapter, and so read their matrices once.
constexpr int kGroupRoutes = 8;
struct RouteGroup {
  int expert, adapter, size;
  int routes[kGroupRoutes], rows[kGroupRoutes];  // the last repeats, if there are fewer
};

struct LayerAdapters {
  View indices;  // [token]
  Adapters fc1_a, fc1_b, fc2_a, fc2_b;
  float* shrunk = nullptr;       // on the CPU: [route][FC2's rank]
  u8* deltas = nullptr;          // on a GPU: FC2's, laid out as its output
  RouteGroup* groups = nullptr;  // on a GPU

  // Returns -1 for a token without one.
  MOEKERN_INLINE int adapter_of(int token) const {
    const u32 adapter = indices ? indices.as<u32>(token) : ~0u;
    return fc1_a.has(adapter) ? int(adapter) : -1;
  }

  // If gate and up have their own A, each has a part of B: every `step`th row from `first`.
  struct Part {
    SmallMatrix b;
    int first, step;
  };
  MOEKERN_INLINE int fc1_parts() const { return fc1_a.rows > fc1_b.columns ? 2 : 1; }
  MOEKERN_INLINE Part fc1_part(const Activation& activation, int adapter, int expert,
                               int part) const {
    const SmallMatrix whole = fc1_b.at(adapter, expert);
    if (fc1_parts() == 1) return {whole, 0, 1};
    const int inner = whole.rows / 2,
              first = part ? activation.up_row(0, inner) : activation.gate_row(0, inner);
    Part half{whole.slice(first, inner), first, activation.column_step()};
    half.b.values.stride[0] *= half.step;
    return half;
  }
};

// out[token][slot] = matrices[adapter of the token][expert of the slot] * x[token][slot], or zeros.
// With `sums`, out is [token] and takes their weighted sum.
struct BgmvCall {
  Adapters matrices;
  int tokens, top_k;
  View x;  // [token][slot][column]
  View topk_indices, topk_weights, lora_indices;
  View out;  // [token][slot][row]
  bool sums = false;
  ExpertIds ids;

  MOEKERN_INLINE int adapter_of(int token) const {
    const u32 adapter = lora_indices.as<u32>(token);
    return matrices.has(adapter) ? int(adapter) : -1;
  }
  MOEKERN_INLINE int expert_of(int token, int slot) const {
    return ids.expert(topk_indices.as<u32>(token, slot), matrices.experts);
  }
  MOEKERN_INLINE View input(int token, int slot) const {
    return {x.at(token, slot), {x.stride[2]}, x.type};
  }
};

}  // namespace moekern
