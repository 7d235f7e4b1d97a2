// The persistent GEMM for batches: producer warps and two consumer warpgroups around a ring of
// stages. K is never split, so a token's bits do not depend on the tile that it lands in.
#pragma once

#include "cuda/tiled_epilogue.cuh"
#include "cuda/tiled_producer.cuh"

namespace moekern::cuda::MOEKERN_ARCH {

// A descriptor takes the offset within the block's own memory.
MOEKERN_DEVICE u32 offset_over_16(u32 address) { return warp_uniform(address % (1 << 18) / 16); }

// An arrival releases only its own thread's reads. So lanes that have read what cp.async wrote each
// arrive, and where only wgmma has, whose wait is the whole warp's, one lane stands for all.
template <class D, bool kEachLane>
MOEKERN_DEVICE void release_stage(const Ring& ring) {
  if constexpr (kEachLane) barrier_arrive(ring.empty());
  if constexpr (kHopper && !D::kPacked) {
    if (lane_index() < ring.shape.cluster - kEachLane) {
      const int block = kEachLane ? 1 - rank_in_cluster() : lane_index();
      barrier_arrive_for_warp_in_cluster(address_in_block(ring.empty(), block));
    }
  } else if constexpr (!kEachLane) {
    if (lane_index() == 0) barrier_arrive_for_warp(ring.empty());
  }
}

template <class D, class Consumer>
MOEKERN_DEVICE void consume(const LayerCall& call, Ring ring) {
  const Turns turns;
  for (JobRing jobs;; ++jobs.count) {
    barrier_wait_watched(jobs.posted(), jobs.parity());
    // In uniform registers, the job costs the K loop none of its own.
    const Job job = warp_uniform(jobs.slot().job);
    if (job.fc == kExit) return;
    const int stages = ceil_div(u32(call.projection(job.fc).weights.columns), Stage<D>::kColumns);
#pragma unroll 1
    for (int slice = job.first_slice; slice < job.end_slice; ++slice) {
      prefetch_bias(call, job, slice);
      Consumer::run(call, jobs.slot(), job, slice, ring, turns, stages);
      __syncwarp();
    }
    if (lane_index() == 0) barrier_arrive(jobs.done());
    __syncwarp();  // or ptxas takes the whole loop for divergent, and gives it no uniform registers
  }
}

// Consumer::run multiplies one slice and stores it.
template <class D, class Consumer>
__global__ __launch_bounds__(kTiledThreads,
                             1) void kernel(const __grid_constant__ LayerCall call,
                                            const __grid_constant__ TiledShape shape) {
  const Ring ring{shape, u32(warp_uniform(shared_address(shared)))};
  init_barriers(shape);
  if constexpr (kHopper) {
    if (threadIdx.x >= shape.first_fc && threadIdx.x <= shape.last_fc) {
      prefetch_tensor_map(&shape.maps[threadIdx.x].codes);
      if (D::kScaling != Scaling::None) prefetch_tensor_map(&shape.maps[threadIdx.x].scales);
    }
  }
  __syncthreads();
  if constexpr (kHopper) {
    if (is_clustered<D>(shape)) sync_cluster();
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp_index() < kProducerWarps) {
    if constexpr (kHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    produce<D>(call, ring);
  } else {
    if constexpr (kHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume<D, Consumer>(call, ring);
  }
  // The other block may still be signalling to this one.
  if constexpr (kHopper) {
    if (is_clustered<D>(shape)) sync_cluster();
  }
}

}  // namespace moekern::cuda::MOEKERN_ARCH
