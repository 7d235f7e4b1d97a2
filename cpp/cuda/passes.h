// The kernels around the tensor-core GEMMs.
#pragma once

#include "core/backend.h"
#include "cuda/device.h"

namespace moekern::cuda {

constexpr int kFloat32TileLimit = 32;

// Sorts the routes by expert, and cuts each expert's rows into tiles of at most `limit`. All
// but its last are a multiple of `step`.
void sort_routes(const Launcher& launch, const LayerCall& call, int limit, int step);

// Write a projection's input: from x, and from FC1's raw output or the caller's rows.
void stage_input(const Launcher& launch, const LayerCall& call);
void stage_intermediate(const Launcher& launch, const LayerCall& call);

// With adapters. Sorted routes may be grouped, and get FC2's delta with the activation. For others,
// adapt_fc2 finds it beside FC2.
void group_routes(const Launcher& launch, const LayerCall& call);
void activate_with_adapters(const Launcher& launch, const LayerCall& call);
void adapt_fc2(const Launcher& launch, const LayerCall& call);
void add_deltas(const Launcher& launch, const LayerCall& call);

void multiply_float32(const Launcher& launch, const LayerCall& call, int fc, int limit);

// Adds each token's experts in the order of their slots.
void combine(const Launcher& launch, const LayerCall& call);

void find_peaks(const Launcher& launch, const PeakJob& job);
void encode_floats(const Launcher& launch, const EncodeJob& job);

void run_job(const Launcher& launch, const RouteCall& call);
void run_job(const Launcher& launch, const SortCall& call);
void run_job(const Launcher& launch, const BgmvCall& call);
void run_job(const Launcher& launch, const TailCall& call);
#define X(Job) void run_job(const Launcher& launch, const Job& job);
MOEKERN_JOBS(X)
MOEKERN_STAGE_JOBS(X)
#undef X

}  // namespace moekern::cuda
