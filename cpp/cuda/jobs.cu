// Runs the code that the CPU shares: the conversion jobs and the router.
#include "cuda/passes.h"
#include "cuda/ptx/sync.cuh"

namespace moekern::cuda {
namespace {

constexpr i64 kMaxBlocks = 1 << 20;
constexpr int kJobThreads = 128;

template <class Job>
__global__ __launch_bounds__(kJobThreads) void job_kernel(const __grid_constant__ Job job) {
  wait_for_previous_kernel();
  const Grid& grid = job.grid;
  for (i64 cell = i64(blockIdx.x) * kJobThreads + threadIdx.x; cell < grid.size();
       cell += i64(gridDim.x) * kJobThreads) {
    const i64 row = cell / grid.columns;
    job(row / grid.rows, row % grid.rows, cell % grid.columns);
  }
}

struct Warp {
  static constexpr int kLanes = 32;
  int lane;

  MOEKERN_DEVICE void sync() const { __syncwarp(); }
  MOEKERN_DEVICE u32 max(u32 value) const { return __reduce_max_sync(kAllLanes, value); }
  MOEKERN_DEVICE float sum(float value) const {
    for (int distance = 16; distance > 0; distance /= 2)
      value += __shfl_xor_sync(kAllLanes, value, distance);
    return value;
  }
};

__global__ void route_kernel(const __grid_constant__ RouteCall call) {
  extern __shared__ u32 scratch[];
  const int warps = blockDim.x / 32, warp = threadIdx.x / 32;
  Router<Warp> router(call, {lane_index()}, scratch + warp * call.scratch_words());
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (i64 token = i64(blockIdx.x) * warps + warp; token < call.tokens;
       token += i64(gridDim.x) * warps)
    router(token);
}

}  // namespace

void run_job(const Launcher& launch, const RouteCall& call) {
  const int bytes = call.scratch_words() * sizeof(u32), warps = bytes <= 12 << 10 ? 4 : 1;
  launch(route_kernel,
         {lesser(ceil_div(call.tokens, warps), kMaxBlocks), 32 * warps, warps * bytes}, call);
}

#define X(Job)                                                                     \
  void run_job(const Launcher& launch, const Job& job) {                           \
    const i64 blocks = lesser(ceil_div(job.grid.size(), kJobThreads), kMaxBlocks); \
    if (blocks > 0) launch(job_kernel<Job>, {blocks, kJobThreads}, job);           \
  }
MOEKERN_JOBS(X)
#undef X

}  // namespace moekern::cuda
