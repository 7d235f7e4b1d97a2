#include "cuda/passes.h"
#include "cuda/ptx/sync.cuh"

namespace moekern::cuda {
namespace {

constexpr int kThreads = 1024;

// The sum of `value` over all earlier threads of the block.
MOEKERN_DEVICE int2 exclusive_sum(int2 value) {
  __shared__ int2 warp_totals[32];
  int2 sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance),
              y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (lane_index() >= distance) sum.x += x, sum.y += y;
  }
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = sum;
  __syncthreads();
  const int2 before = lane_index() < threadIdx.x / 32 ? warp_totals[lane_index()] : int2{0, 0};
  return {sum.x - value.x + __reduce_add_sync(kAllLanes, before.x),
          sum.y - value.y + __reduce_add_sync(kAllLanes, before.y)};
}

// Calls visit(route, expert) for this thread's share of all routes.
template <class Visit>
MOEKERN_DEVICE void for_each_route(const LayerCall& call, Visit visit) {
  const View& ids = call.topk_indices;
  const bool dense = ids.stride[1] == 4 && ids.stride[0] == 4 * call.top_k &&
                     reinterpret_cast<uintptr_t>(ids.data) % 16 == 0;
  const int in_vectors = dense ? call.routes() / 4 * 4 : 0;
#pragma unroll 4
  for (int route = 4 * threadIdx.x; route < in_vectors; route += 4 * kThreads) {
    const uint4 four = *reinterpret_cast<const uint4*>(ids.data + 4 * route);
    visit(route, call.expert_with(four.x)), visit(route, call.expert_with(four.y));
    visit(route, call.expert_with(four.z)), visit(route, call.expert_with(four.w));
  }
  for (int route = in_vectors + threadIdx.x; route < call.routes(); route += kThreads)
    visit(route, call.expert_of(route));
}

// Every block counts all the ids and then places only its own, which needs no barrier across the
// grid. The order of an expert's rows varies from run to run; no result depends on it.
__global__ __launch_bounds__(kThreads) void sort_kernel(const __grid_constant__ LayerCall call,
                                                        int limit, int step) {
  extern __shared__ int counts[];
  const int experts = call.experts(), begin = blockIdx.x * kThreads, route = begin + threadIdx.x;
  int *earlier = counts, *rest = counts + experts;
  for (int i = threadIdx.x; i < 2 * experts; i += kThreads) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int own = route < call.routes() ? call.expert_of(route) : -1;
  for_each_route(call, [&](int other, int expert) {
    if (expert >= 0) atomicAdd((other < begin ? earlier : rest) + expert, 1);
  });
  __syncthreads();

  // Each thread now stands for a few experts, and sums their rows (x) and tiles (y).
  const int share = ceil_div(experts, kThreads), first = threadIdx.x * share,
            last = min(first + share, experts);
  int2 total = {};
  for (int e = first; e < last; ++e)
    total.x += earlier[e] + rest[e], total.y += ceil_div(earlier[e] + rest[e], limit);
  int2 next = exclusive_sum(total);
  const Sorting& s = call.sorting;
  for (int e = first; e < last; ++e) {
    const int rows = earlier[e] + rest[e];
    if (blockIdx.x == 0) {
      cut_into_tiles(e, next.x, rows, limit, step, [&](Tile tile) {
        s.counters[kTileProgress + next.y] = 0;
        s.tiles[next.y++] = tile;
      });
    }
    earlier[e] += next.x;
    next.x += rows;
  }
  if (route == kThreads - 1) {
    s.counters[kTileCount] = next.y, s.counters[kRowCount] = next.x;
    s.counters[kGroupCount] = s.counters[kNextItem + kFc1] = s.counters[kNextItem + kFc2] = 0;
  }
  __syncthreads();

  if (route >= call.routes()) return;
  const int row = s.row_of_route[route] = own < 0 ? -1 : atomicAdd(earlier + own, 1);
  if (row < 0) return;
  s.token_of_row[row] = route / call.top_k;
  if (s.route_of_row) s.route_of_row[row] = route;
}

// A block for each expert, and one for the routes to skip.
__global__ __launch_bounds__(kThreads) void list_kernel(const __grid_constant__ SortCall call) {
  __shared__ int next;
  const int routes = call.tokens * call.top_k;
  const int* const experts = &call.experts_of_routes.as<int>(0);
  const auto bucket = [&](int route) {
    return route < routes ? min(u32(experts[route]), call.experts) : ~0u;
  };
  // Returns the sum over earlier threads and earlier calls.
  const auto advance = [&](int count) {
    __syncthreads();
    const int before = next + exclusive_sum({count, 0}).x;
    __syncthreads();
    if (threadIdx.x == kThreads - 1) next = before + count;
    return before;
  };
  if (threadIdx.x == 0) next = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  int earlier = 0;
  for (int route = threadIdx.x; route < routes; route += kThreads)
    earlier += bucket(route) < blockIdx.x;
  earlier += advance(earlier);
  if (threadIdx.x == kThreads - 1) call.offsets[blockIdx.x] = earlier;
  constexpr int kShare = 8;
  for (int first = 0; first < routes; first += kShare * kThreads) {
    const int own = first + kShare * threadIdx.x;
    u32 found = 0;
    for (int i = 0; i < kShare; ++i) found |= (bucket(own + i) == blockIdx.x) << i;
    for (int place = advance(__popc(found)); found; found &= found - 1)
      call.routes[place++] = own + __ffs(found) - 1;
  }
}

}  // namespace

void run_job(const Launcher& launch, const SortCall& call) {
  launch(list_kernel, {call.experts + 1, kThreads}, call);
}

void sort_routes(const Launcher& launch, const LayerCall& call, int limit, int step) {
  launch(sort_kernel,
         {ceil_div(call.routes(), kThreads), kThreads, 2 * call.experts() * int(sizeof(int))}, call,
         limit, step);
}

}  // namespace moekern::cuda
