// The passes that write a GEMM's input, with a block for each row.
#include "cuda/passes.h"
#include "cuda/staged_row.cuh"

namespace moekern::cuda {
namespace {

__global__ void stage_input_kernel(const __grid_constant__ LayerCall call) {
  const bool per_row = call.input_per_row();
  // The sort has waited for all earlier kernels, so this one may run beside it.
  if (!call.sorting.tiles || per_row) wait_for_previous_kernel();
  let_next_kernel_start();
  const int token = per_row ? blockIdx.x / call.top_k : blockIdx.x,
            expert = per_row ? call.expert_of(blockIdx.x) : 0;
  if (expert < 0) return;
  stage_row(
      call, kFc1, expert, per_row ? call.row_of(blockIdx.x) : token,
      [&](int column, int count, Values& values) {
        load_values(call.x.type, call.x.at(token, column), call.x.stride[1], count, values);
      },
      [&](int column, int count) {
        return read_run(call.x.type, call.x.at(token, column), call.x.stride[1], count);
      });
  if (blockIdx.x == 0) wait_for_previous_kernel();  // the next kernel waits for this one alone
}

// FC1 has waited for all that these, and FC2, read early.
__global__ void activate_kernel(const __grid_constant__ LayerCall call) {
  let_next_kernel_start();
  const Activated activated(call, blockIdx.x);
  wait_for_previous_kernel();
  if (activated.expert >= 0)
    stage_intermediate_row(call, activated.expert, activated.row, activated);
}

__global__ void export_kernel(const __grid_constant__ LayerCall call) {
  let_next_kernel_start();
  const Activated activated(call, blockIdx.x);
  wait_for_previous_kernel();
  activated.store(call.intermediate_of(activated.route));
}

__global__ void stage_given_kernel(const __grid_constant__ LayerCall call) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int route = blockIdx.x, expert = call.expert_of(route);
  if (expert >= 0)
    stage_intermediate_row(call, expert, call.row_of(route), Stored{call.intermediate_of(route)});
}

int threads_for(const Projection& p) {
  const int width = p.input.type == Element::E4M3 ? kRunWidth : kWidth;
  return lesser(round_up(ceil_div(p.weights.columns, width), 32), 512);
}

}  // namespace

void stage_input(const Launcher& launch, const LayerCall& call) {
  launch(stage_input_kernel,
         {call.input_per_row() ? call.routes() : call.tokens, threads_for(call.fc1)}, call);
}

void stage_intermediate(const Launcher& launch, const LayerCall& call) {
  if (call.stage == Stage::Fc2)
    return launch(stage_given_kernel, {call.routes(), threads_for(call.fc2)}, call);
  if (call.stage == Stage::Fc1)
    return launch(export_kernel, {call.routes(), threads_for(call.fc2)}, call);
  launch(activate_kernel, {call.routes(), threads_for(call.fc2)}, call);
}

}  // namespace moekern::cuda
