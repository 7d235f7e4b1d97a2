// The GEMMs are compiled twice: with Hopper's copy engine and wgmma, and with what sm_80 and every
// later GPU has.
#pragma once

#ifdef MOEKERN_HOPPER
#define MOEKERN_ARCH hopper
#else
#define MOEKERN_ARCH ampere
#endif

namespace moekern::cuda {

namespace hopper {
constexpr bool kHopper = true;
const void* streaming_kernel(int decoder, int fc, bool split);
const void* tiled_kernel(int decoder);
const void* wide_fp8_kernel();
}  // namespace hopper

namespace ampere {
constexpr bool kHopper = false;
const void* streaming_kernel(int decoder, int fc, bool split);
const void* tiled_kernel(int decoder);
}  // namespace ampere

}  // namespace moekern::cuda
