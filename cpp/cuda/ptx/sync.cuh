// Synchronisation between lanes, warps, blocks and kernels.
#pragma once

#include "cuda/ptx/memory.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define MOEKERN_SM90_PTX
#define MOEKERN_MBARRIER_WAIT "mbarrier.try_wait.parity.shared.b64"
#else
#define MOEKERN_MBARRIER_WAIT "mbarrier.test_wait.parity.shared.b64"
#endif

namespace moekern::cuda {

constexpr u32 kAllLanes = ~0u;
// Many seconds. A lost signal then traps, and does not hang the GPU.
constexpr int kSpinLimit = 1 << 26;

// A kernel short of registers would spill what the compiler derives from this ahead of its loops.
MOEKERN_DEVICE u32 thread_index() {
  u32 index = threadIdx.x;
#ifdef MOEKERN_NO_HOISTING
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}
MOEKERN_DEVICE int lane_index() { return thread_index() % 32; }
// Tells the compiler that a value is the same across the warp, so it can use uniform registers.
template <class T>
MOEKERN_DEVICE T warp_uniform(T value) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(kAllLanes, word, 0);
  memcpy(&value, words, sizeof value);
  return value;
}
MOEKERN_DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }

MOEKERN_DEVICE bool elect_one() {
#ifdef MOEKERN_SM90_PTX
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
#else
  return lane_index() == 0;
#endif
}

// ptxas moves no arithmetic across this, which has no other effect.
MOEKERN_DEVICE void keep_order() { asm volatile("pmevent 0;"); }

MOEKERN_DEVICE void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

MOEKERN_DEVICE void release_warps(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

// Programmatic dependent launch. The wait returns once the previous kernel has ended and its
// writes are visible.
MOEKERN_DEVICE void wait_for_previous_kernel() {
#ifdef MOEKERN_SM90_PTX
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
MOEKERN_DEVICE void let_next_kernel_start() {
#ifdef MOEKERN_SM90_PTX
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

MOEKERN_DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
MOEKERN_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// A count needs sm_90.
MOEKERN_DEVICE void barrier_arrive_for_warp(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], 32;" ::"r"(barrier) : "memory");
}
MOEKERN_DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Arrives once this thread's cp.async copies have landed.
MOEKERN_DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
MOEKERN_DEVICE void barrier_wait(u32 barrier, int parity) {
#pragma unroll 1
  for (int spins = 0, done;; ++spins) {
    asm volatile("{ .reg .pred p; " MOEKERN_MBARRIER_WAIT " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    if (done) return;
    if (spins == kSpinLimit) __trap();
  }
}
// For loops that must stay free of divergence. Another warp's bounded wait has to outlive it.
MOEKERN_DEVICE void barrier_wait_watched(u32 barrier, int parity) {
  asm volatile("{ .reg .pred p; RETRY: " MOEKERN_MBARRIER_WAIT
               " p, [%0], %1; @!p bra RETRY; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

MOEKERN_DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Clusters need sm_90.
MOEKERN_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// Where another block of the cluster has what this one has at `address`.
MOEKERN_DEVICE u32 address_in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
MOEKERN_DEVICE void barrier_arrive_for_warp_in_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], 32;" ::"r"(barrier) : "memory");
}
// Stores a word in another block, where it completes four bytes of a barrier.
MOEKERN_DEVICE void send_word(u32 to, u32 word, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to),
      "r"(word), "r"(barrier)
      : "memory");
}

MOEKERN_DEVICE void counter_signal(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
MOEKERN_DEVICE void counter_wait(const int* counter, int target) {
#pragma unroll 1
  for (int spins = 0, value;; ++spins) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    if (value >= target) return;
    if (spins == kSpinLimit) __trap();
  }
}

}  // namespace moekern::cuda
