// A layer's adapters: FC1's delta, the activation, and FC2's delta, a group of routes at a time.
#include <initializer_list>

#include "cuda/adapters.cuh"
#include "cuda/passes.h"
#include "cuda/staged_row.cuh"

namespace moekern::cuda {
namespace {

// Rows are sorted by expert, so groups are sought within windows of this many.
constexpr int kWindow = 256;

__global__ __launch_bounds__(kWindow) void group_kernel(const __grid_constant__ LayerCall call) {
  __shared__ int2 keys[kWindow];  // expert and adapter
  __shared__ int routes[kWindow];
  const Sorting& sorting = call.sorting;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int first = blockIdx.x * kWindow, own = threadIdx.x;
  int2 key = {-1, -1};
  if (first + own < sorting.counters[kRowCount]) {
    const int route = routes[own] = sorting.route_of_row[first + own];
    key = {call.expert_of(route), call.lora.adapter_of(route / call.top_k)};
  }
  keys[own] = key;
  __syncthreads();
  u32 alike[kWindow / 32] = {};
#pragma unroll 2
  for (int bit = 0; bit < 32; ++bit) {
#pragma unroll
    for (int i = 0; i < kWindow / 32; ++i)
      alike[i] |= u32(keys[32 * i + bit].x == key.x && keys[32 * i + bit].y == key.y) << bit;
  }
  int earlier = 0;
#pragma unroll
  for (int i = 0; i < kWindow / 32; ++i) {
    const u32 before = alike[i] & __funnelshift_lc(~0u, 0, max(own - 32 * i, 0));
    earlier += __popc(before), alike[i] ^= before;
  }
  if (key.x < 0 || earlier % kGroupRoutes != 0) return;
  RouteGroup& group = call.lora.groups[atomicAdd(sorting.counters + kGroupCount, 1)];
  int size = 0, member = own;
  const auto put = [&](int i) { group.routes[i] = routes[member], group.rows[i] = first + member; };
#pragma unroll
  for (int i = 0; i < kWindow / 32; ++i) {
    for (; alike[i] && size < kGroupRoutes; alike[i] &= alike[i] - 1)
      member = 32 * i + __ffs(alike[i]) - 1, put(size++);
  }
  for (int i = size; i < kGroupRoutes; ++i) put(i);
  group.expert = key.x, group.adapter = key.y, group.size = size;
}

struct Shared {
  PartialSums partial;
  alignas(16) float shrunk[kGroupRoutes][2 * kMaxLoraRank + 16];  // padded against bank conflicts
};

// Each four lanes of a warp stand for one route of the block's group.
template <int kBytes, int kIntermediateBytes>
class GroupPass {
 public:
  MOEKERN_DEVICE GroupPass(const LayerCall& call, Shared& shared) : call_(call), shared_(shared) {
    if (call.lora.groups) {
      group_ = call.lora.groups + blockIdx.x;
      if (blockIdx.x >= __ldcg(call.sorting.counters + kGroupCount)) return;
      expert_ = __ldcg(&group_->expert), adapter_ = __ldcg(&group_->adapter);
      size_ = __ldcg(&group_->size);
      route_ = __ldcg(group_->routes + member()), row_ = __ldcg(group_->rows + member());
    } else {
      route_ = blockIdx.x, row_ = call.row_of(route_), size_ = 1;
      expert_ = call.expert_of(route_), adapter_ = call.lora.adapter_of(route_ / call.top_k);
    }
  }

  MOEKERN_DEVICE bool is_empty() const { return expert_ < 0; }

  MOEKERN_DEVICE void shrink_x() const {
    if (adapter_ < 0) return;
    const LayerAdapters& lora = call_.lora;
    const int rank = lora.fc1_b.columns;
    // With few routes, each later product would wait for memory alone.
    if (!call_.sorting.tiles) {
      for (const Adapters* later : {&lora.fc1_b, &lora.fc2_a, &lora.fc2_b})
        prefetch_matrix(of(*later));
    }
    const View x{call_.x.at(route_ / call_.top_k), {call_.x.stride[1]}, call_.x.type};
    shrink<kBytes, kBytes>(of(lora.fc1_a), x, shared_.partial, [&](int row, int r, float sum) {
      shared_.shrunk[r][row < rank ? row : row - rank + kMaxLoraRank] = sum;
    });
  }

  MOEKERN_DEVICE void make_intermediate() const {
    // Other types and roundings need a whole row first.
    const bool at_once = !call_.fc2.rounding && call_.fc2.input.type == Element::BF16;
    activate(at_once);
    __syncthreads();
#pragma unroll 1
    for (int r = 0; !at_once && r < size_; ++r) {
      const int row = group_ ? __ldcg(group_->rows + r) : row_;
      stage_intermediate_row(call_, expert_, row, Stored{intermediate(row)});
      __syncthreads();
    }
  }

  MOEKERN_DEVICE void make_deltas() const {
    if (adapter_ < 0) return;
    prefetch_matrix(of(call_.lora.fc2_b));
    shrink<kBytes, kIntermediateBytes>(
        of(call_.lora.fc2_a), intermediate(row_), shared_.partial,
        [&](int row, int r, float sum) { shared_.shrunk[r][row] = sum; });
    store_deltas();
  }

 private:
  MOEKERN_DEVICE static int member() { return lane_index() / 4; }
  MOEKERN_DEVICE static int own_column() { return lane_index() % 4 * kWidth; }
  MOEKERN_DEVICE SmallMatrix of(const Adapters& m) const { return m.at(adapter_, expert_); }
  MOEKERN_DEVICE View intermediate(int row) const {
    return call_.activation.gates_in(call_.fc1.output.row<float>(row), call_.inner());
  }

  // Leaves the intermediate in the place of the gates.
  MOEKERN_DEVICE void activate(bool stages) const {
    const Activated activated(call_, route_, expert_, row_);
    const Activation& activation = call_.activation;
    const int inner = call_.inner(), up_part = call_.lora.fc1_parts() - 1;
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kExpandedRows; first < inner;
         first += kAdapterWarps * kExpandedRows) {
      const int column = first + own_column(), count = member() < size_ ? inner - column : 0;
      Values values;
      activated(column, count, values, [&](Values(&sums)[2]) {
        if (adapter_ < 0) return;
        expand<kBytes>(
            of(call_.lora.fc1_b),
            [&](int part, int i) {
              const int at = min(first + i, inner - 1);
              return part ? activation.up_row(at, inner) : activation.gate_row(at, inner);
            },
            [&](int part) { return shared_.shrunk[member()] + part * up_part * kMaxLoraRank; },
            sums);
      });
      if (count <= 0) continue;
      const View to = intermediate(row_);
      store_values(Element::F32, to.at(column), to.stride[0], count, values);
      for (int i = 0; i < kWidth; ++i) values[i] = i < count ? values[i] : 0;
      if (stages)
        store_values(Element::BF16, call_.fc2.input.row(row_) + 2 * column, 2, kWidth, values);
    }
  }

  MOEKERN_DEVICE void store_deltas() const {
    constexpr int kParts = kBytes == kAnyLayout ? 1 : 4, kRows = kParts * kExpandedRows;
    const SmallMatrix b = of(call_.lora.fc2_b);
    const Rows deltas{call_.lora.deltas, call_.fc2.output.stride, call_.fc2.output.type};
    const int bytes = bytes_of(deltas.type);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * kRows; first < b.rows; first += kAdapterWarps * kRows) {
      Values sums[kParts] = {};
      expand<kBytes>(
          b, [&](int part, int i) { return min(first + part * kExpandedRows + i, b.rows - 1); },
          [&](int) { return shared_.shrunk[member()]; }, sums);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int column = first + part * kExpandedRows + own_column();
        u8* const to =
            static_cast<u8*>(__builtin_assume_aligned(deltas.row(row_) + column * bytes, 16));
        if (member() < size_ && column < b.rows)
          store_values(deltas.type, to, bytes, kWidth, sums[part]);
      }
    }
  }

  const LayerCall& call_;
  Shared& shared_;
  const RouteGroup* group_ = nullptr;
  int expert_ = -1, adapter_, size_, route_, row_;
};

// FC1 has waited for all that this, and FC2, read early. So the first product runs beside FC1.
template <int kBytes, int kIntermediateBytes>
__global__ __launch_bounds__(kAdapterThreads,
                             2) void adapted_kernel(const __grid_constant__ LayerCall call,
                                                    bool first_half, bool second_half) {
  extern __shared__ float4 shared[];  // dynamic, so that it shares an SM with the GEMMs
  let_next_kernel_start();
  const GroupPass<kBytes, kIntermediateBytes> pass(call, *reinterpret_cast<Shared*>(shared));
  if (!pass.is_empty() && first_half) {
    pass.shrink_x();
    wait_for_previous_kernel();
    pass.make_intermediate();
  }
  if (!pass.is_empty() && second_half) pass.make_deltas();
  if (blockIdx.x == 0) wait_for_previous_kernel();  // the next kernel waits for this one alone
}

void run_halves(const Launcher& launch, const LayerCall& call, bool first, bool second) {
  const LayerAdapters& lora = call.lora;
  bool vectors = bits_of(call.x.type) == 16 && has_aligned_rows(call.x, call.hidden());
  for (const Adapters* m : {&lora.fc1_a, &lora.fc1_b, &lora.fc2_a, &lora.fc2_b})
    vectors &= has_short_vectors(*m);
  const auto kernel = !vectors                             ? adapted_kernel<kAnyLayout, kAnyLayout>
                      : call.activation.column_step() == 1 ? adapted_kernel<2, 4>
                                                           : adapted_kernel<2, kAnyLayout>;
  // In each window, each expert has at most one group for each adapter that is not full.
  const i64 short_groups =
      (call.experts() + ceil_div(call.routes(), kWindow)) * (i64(lora.fc1_a.adapters) + 1);
  i64 groups = call.routes();
  if (lora.groups) groups = lesser(groups, call.routes() / kGroupRoutes + short_groups);
  launch(kernel, {groups, kAdapterThreads, sizeof(Shared)}, call, first, second);
}

}  // namespace

void group_routes(const Launcher& launch, const LayerCall& call) {
  launch(group_kernel, {ceil_div(call.routes(), kWindow), kWindow}, call);
}

void activate_with_adapters(const Launcher& launch, const LayerCall& call) {
  run_halves(launch, call, true, call.sorting.tiles);
}

void adapt_fc2(const Launcher& launch, const LayerCall& call) {
  run_halves(launch, call, false, true);
}

}  // namespace moekern::cuda
