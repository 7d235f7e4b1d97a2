// Hopper's warpgroup MMA, with A in registers and B in shared memory.
#pragma once

#include "core/element.h"
#include "cuda/ptx/memory.cuh"

namespace moekern::cuda {

MOEKERN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOEKERN_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
MOEKERN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// B is K-major with the 128-byte swizzle; `group_bytes` lie between successive eight of its rows.
MOEKERN_DEVICE u64 wgmma_descriptor(u32 address_over_16, int group_bytes) {
  return address_over_16 | u64(group_bytes / 16 | 1u << 30) << 32;
}

// d[0 .. N/2) += A (64 x 16) * B (16 x N).
template <int N>
struct Wgmma;

// clang-format off
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define R8 "%0,%1,%2,%3"
#define R16 R8 ",%4,%5,%6,%7"
#define R24 R16 ",%8,%9,%10,%11"
#define R32 R24 ",%12,%13,%14,%15"
#define R40 R32 ",%16,%17,%18,%19"
#define R48 R40 ",%20,%21,%22,%23"
#define R64 R48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define R80 R64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define R96 R80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define R112 R96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define R128 R112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define R144 R128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA(N, type, inputs, ...)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" R##N "}, " \
               inputs ", 1, 1, 1, 0;"                                                         \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define DEFINE_WGMMA(N, ...)                                              \
  template <>                                                             \
  struct Wgmma<N> {                                                       \
    template <Element kType>                                              \
    MOEKERN_DEVICE static void run(float* d, const u32 (&a)[4], u64 b) {  \
      if constexpr (kType == Element::BF16) WGMMA(N, "bf16", __VA_ARGS__); \
      if constexpr (kType == Element::F16) WGMMA(N, "f16", __VA_ARGS__);  \
    }                                                                     \
  };
DEFINE_WGMMA(8, "{%4,%5,%6,%7}, %8", D4(0))
DEFINE_WGMMA(16, "{%8,%9,%10,%11}, %12", D8(0))
DEFINE_WGMMA(24, "{%12,%13,%14,%15}, %16", D8(0), D4(8))
DEFINE_WGMMA(32, "{%16,%17,%18,%19}, %20", D16(0))
DEFINE_WGMMA(40, "{%20,%21,%22,%23}, %24", D16(0), D4(16))
DEFINE_WGMMA(48, "{%24,%25,%26,%27}, %28", D16(0), D8(16))
DEFINE_WGMMA(64, "{%32,%33,%34,%35}, %36", D32(0))
DEFINE_WGMMA(80, "{%40,%41,%42,%43}, %44", D32(0), D8(32))
DEFINE_WGMMA(96, "{%48,%49,%50,%51}, %52", D32(0), D16(32))
DEFINE_WGMMA(112, "{%56,%57,%58,%59}, %60", D32(0), D16(32), D8(48))
DEFINE_WGMMA(128, "{%64,%65,%66,%67}, %68", D32(0), D32(32))
DEFINE_WGMMA(144, "{%72,%73,%74,%75}, %76", D32(0), D32(32), D8(64))
// clang-format on

}  // namespace moekern::cuda
