// FC1 and FC2 for a few tokens, as two kernels joined by programmatic dependent launch. FC2 starts
// while FC1 runs and fills its shared memory with weights before it waits. A block of FC2 owns a
// few columns of the output for all experts, so the weighted sum needs no atomics and no third
// kernel.

#include "cuda/epilogue.cuh"
#include "cuda/task_sums.cuh"

namespace moekern::cuda::MOEKERN_ARCH {
namespace {

// As many as let a block of each kernel share an SM.
template <class D>
constexpr int kRegisters = D::kFp8 ? 80 : 64;

extern __shared__ __align__(128) u8 shared[];

MOEKERN_DEVICE StreamControl& control() { return *reinterpret_cast<StreamControl*>(shared); }

// The first warp holds the experts of routes `lane` and `lane + 32`.
struct RouteExperts {
  const u32* address[2];
  int expert[2];

  MOEKERN_DEVICE RouteExperts(const LayerCall& call, Divisor top_k) {
    for (int i = 0; i < 2; ++i) {
      const int route = min(32 * i + lane_index(), call.routes() - 1),
                token = top_k.quotient(route);
      address[i] = &call.topk_indices.as<u32>(token, route - token * top_k.value);
      asm volatile("" : "+l"(address[i]));  // ready before any wait
    }
  }

  MOEKERN_DEVICE void load(const LayerCall& call) {
    for (int i = 0; i < 2; ++i) {
      const bool mine = threadIdx.x < 32 && 32 * i + threadIdx.x < call.routes();
      expert[i] = mine ? int(__ldcg(address[i])) : -1;
    }
  }
};

// Every block sorts the routes itself, which is quicker than a kernel that does it once.
MOEKERN_DEVICE void group_into_tiles(const LayerCall& call, RouteExperts routes) {
  StreamControl& c = control();
  const int lane = lane_index();
  for (int& expert : routes.expert) expert = call.expert_with(expert);
  // A route's rank among those to its expert, and the first route of its tile. One token seldom
  // repeats an expert, so its routes each get a tile without a search.
  u64 alike[2] = {1ull << lane, 1ull << (32 + lane)};
  if (call.tokens > 1) {
    const auto holding = [&](int bit) {
      return __ballot_sync(kAllLanes, routes.expert[0] & bit) |
             u64(__ballot_sync(kAllLanes, routes.expert[1] & bit)) << 32;
    };
    alike[0] = alike[1] = ~holding(INT32_MIN);
#pragma unroll 2
    for (int bit = 1; bit < call.experts(); bit *= 2) {
      const u64 set = holding(bit);
      for (int i = 0; i < 2; ++i) alike[i] &= routes.expert[i] & bit ? set : ~set;
    }
  }
  int rank[2], leader[2];
  for (int i = 0; i < 2; ++i) {
    rank[i] = __popcll(alike[i] << (63 - 32 * i - lane));
    for (int skipped = (rank[i] - 1) / kStreamTileRows * kStreamTileRows; skipped > 0; --skipped)
      alike[i] &= alike[i] - 1;
    leader[i] = __ffsll(alike[i]) - 1;
  }
  u64 leaders = 0;
  for (int i = 0; i < 2; ++i) {
    leaders |= u64(__ballot_sync(kAllLanes, routes.expert[i] >= 0 && leader[i] == 32 * i + lane))
               << 32 * i;
  }
  int tile[2];
  for (int i = 0; i < 2; ++i) {
    const int route = 32 * i + lane;
    tile[i] = routes.expert[i] < 0 ? -1 : __popcll(leaders & ((1ull << leader[i]) - 1));
    c.tile_of_route[route] = tile[i];
    if (!(leaders >> route & 1)) continue;
    c.expert[tile[i]] = routes.expert[i];
    *reinterpret_cast<u64*>(c.routes[tile[i]]) = route * 0x0101010101010101ull;
  }
  __syncwarp();
  for (int i = 0; i < 2; ++i) {
    if (tile[i] >= 0) c.routes[tile[i]][(rank[i] - 1) % kStreamTileRows] = 32 * i + lane;
  }
  if (lane == 0) c.tiles = __popcll(leaders);
}

// Whether a column of a tile holds a route of its own.
MOEKERN_DEVICE bool is_used(const u8* routes, int column) {
  return column == 0 || routes[column] != routes[0];
}

// Thread i fetches the scales of tile i before any weights are requested, and shares them after.
template <class D>
class TileScales {
 public:
  MOEKERN_DEVICE explicit TileScales(const Matrix& m) {
    if (threadIdx.x < control().tiles) scales_ = D::expert_scales(m, control().expert[threadIdx.x]);
  }

  MOEKERN_DEVICE void share() const {
    if (threadIdx.x < kStreamRoutes) control().scales[threadIdx.x] = scales_;
  }

 private:
  ExpertScales scales_{};
};

// Copies one row to shared memory, with zeros after it. `thread` is one of `threads` that do so.
MOEKERN_DEVICE void request_input(const Projection& p, const StreamShape& shape, int row,
                                  int thread, int threads) {
  const u32 to = shared_address(shared) + shape.inputs_at + row * shape.input_stride;
  const u8* from = row_address(p.input.data, row, p.input.stride);
#pragma unroll 4
  for (int byte = 16 * thread; byte < shape.input_stride - 16; byte += 16 * threads) {
    copy_async(to + byte, from + byte, byte < 2 * p.weights.columns);
  }
}

// The warps take the rows by turns.
MOEKERN_DEVICE void request_inputs(const Projection& p, const StreamShape& shape, u64 wanted) {
#pragma unroll 1
  for (int row = warp_index(); row < kStreamRoutes && wanted >> row; row += shape.warps) {
    if (wanted >> row & 1) request_input(p, shape, row, lane_index(), 32);
  }
}

// The input rows of the routes in a range of tiles.
MOEKERN_DEVICE u64 rows_of_tiles(int first, int last, Divisor top_k, bool by_token) {
  u64 rows = 0;
  for (int route = lane_index(); route < kStreamRoutes; route += 32) {
    const int tile = control().tile_of_route[route];
    if (tile >= first && tile <= last) rows |= 1ull << (by_token ? top_k.quotient(route) : route);
  }
  return __reduce_or_sync(kAllLanes, u32(rows)) | u64(__reduce_or_sync(kAllLanes, u32(rows >> 32)))
                                                      << 32;
}

// Rounds the rows that request_inputs brought. `wanted` are the rows to make of them.
MOEKERN_DEVICE void round_inputs(const LayerCall& call, int fc, const StreamShape& shape,
                                 bool splits, u32 wanted) {
  const Projection& p = call.projection(fc);
  const Fp8Rows format(p);
  const StreamControl& c = control();
  const u32 base = shared_address(shared);
  const bool from_token = fc == kFc1 && call.input_per_row(),
             fp16 = fc == kFc1 && call.x.type == Element::F16;
  const int groups = shape.input_rows * shape.groups.value;
#pragma unroll 1
  for (int first = 32 / kFp8GroupLanes * warp_index(); first < groups;
       first += blockDim.x / kFp8GroupLanes) {
    const int index = min(first + lane_index() / kFp8GroupLanes, groups - 1),
              row = shape.groups.quotient(index);
    const bool used = wanted >> row & 1;
    if (!__any_sync(kAllLanes, used)) continue;
    const int group = index - row * shape.groups.value,
              run = group * kFp8GroupLanes + lane_index() % kFp8GroupLanes;
    const int source = from_token ? shape.top_k.quotient(row) : row;
    const u32 from = base + shape.inputs_at + source * shape.input_stride + 2 * kRunWidth * run;
    const Fp8Run rounded(
        format, fp16 ? load_shared_run<Element::F16>(from) : load_shared_run<Element::BF16>(from),
        p.input_scale && used ? p.input_scale.load(c.expert[c.tile_of_route[row]]) : 0);
    const int part = splits ? shape.part_groups.quotient(group) : 0,
              skipped = part * shape.part_groups.value;
    const int column = splits ? row * shape.parts + part : row;
    store_shared(base + shape.codes_at +
                     ((run - skipped * kFp8GroupLanes) * shape.code_rows + column) * kRunWidth,
                 rounded.codes);
    store_shared(base + shape.input_scales_at +
                     ((group - skipped) * kFp8StreamRoutes + column) * sizeof(float),
                 __float_as_uint(rounded.scale));
  }
  fence_async_proxy();
  __syncthreads();
}

// Runs this warp's tasks. Calls store(tile, panel, sums) with the finished sums of each.
template <class D, class Store>
MOEKERN_DEVICE void run_tasks(const LayerCall& call, int fc, const StreamShape& shape,
                              const Tasks& tasks, PanelStream<D>& stream, bool by_token,
                              Store store) {
  const StreamControl& c = control();
  const Share& share = stream.share();
  const int lane = lane_index();
  // In FP8 a warp goes on for as long as the first of its warpgroup does.
  const int leader = warp_index() / 4 * 4;
  if (D::kFp8 && leader >= shape.takers.value * (share.splits ? shape.parts : 1)) return;
  const int behind = D::kFp8 ? share.taker - (share.splits ? 0 : leader) : 0;
#pragma unroll 1
  for (int task = tasks.begin + share.taker; task - behind < tasks.end;
       task += shape.takers.value) {
    const bool has_task = !D::kFp8 || (task < tasks.end && !share.spare);
    const int own = has_task ? task : tasks.begin;
    const int tile = tasks.tile(own), panel = tasks.panel(own, tile);
    const int row = panel * kPanelRows + lane / 4 * 2, route = c.routes[tile][lane % 8];
    const int input = by_token ? shape.top_k.quotient(route) : route;
    const int gain = D::gain(c.scales[tile].bound);
    Finish finish[2];
    finish_rows<D>(finish, call, fc, c.expert[tile], c.scales[tile],
                   [&](int i) { return row + i; });
    float sum[4] = {};
    if constexpr (D::kFp8) {
      if (!sum_in_fp8(shared, sum, call.projection(fc).weights, shape, stream, input, gain,
                      has_task))
        continue;
    } else {
      stream.accumulate(
          sum,
          shared_address(shared) + shape.inputs_at + input * shape.input_stride + lane / 8 * 16,
          gain);
      if (share.splits && shape.parts > 1 && !add_parts(shared, shape, share, sum)) continue;
    }
    for (int i = 0; i < 4; ++i) {
      if (D::kOperand == Element::F16)
        sum[i] *= input_scale(call, fc, c.routes[tile][lane % 4 * 2 + i % 2]);
      sum[i] = finish[i / 2](sum[i]);
    }
    store(tile, row, sum);
    __syncwarp();
  }
}

// `row` is the first of this lane's pair; in two ranges, that of the gate.
MOEKERN_DEVICE void store_activated(const LayerCall& call, int tile, int row, float (&gate)[4],
                                    const float (&up)[4]) {
  const Activation& activation = call.activation;
  const u8* routes = control().routes[tile];
  // The commonest is spared the loads and the jump through a table.
  if (activation.type == ActivationType::Swiglu) {
    activate(ActivationType::Swiglu, gate, up, {});
  } else {
    activate(activation.type, gate, up, activation.values(control().expert[tile]));
  }
  for (int i = 0; i < 2; ++i) {
    const int column = lane_index() % 4 * 2 + i;
    if (!is_used(routes, column)) continue;
    u16* to = call.fc2.input.row<u16>(routes[column]);
    const u32 pair = Bf16Pairs::pack(gate[i], gate[i + 2]);
    if (activation.gate_layout == GateLayout::Interleaved) {
      to[row / 2] = pair;
    } else {
      *reinterpret_cast<u32*>(to + row - activation.gate_row(0, call.inner())) = pair;
    }
  }
}

// Gate and up go to separate warps, because at one token a panel's chain of MMAs is the critical
// path.
template <class D, bool kSplits>
__global__ void __maxnreg__(kRegisters<D>)
    fc1_kernel(const __grid_constant__ LayerCall call, const __grid_constant__ StreamShape shape) {
  const Matrix& m = call.fc1.weights;
  // In FP8 the block fetches x itself, and then makes any rows for routes.
  const bool by_token = !call.input_per_row(), fetches_tokens = D::kFp8 || by_token;
  const bool one_row = fetches_tokens && call.tokens == 1;
  RouteExperts routes(call, shape.top_k);
  PanelStream<D>::init_barriers(control());
  wait_for_previous_kernel();
  routes.load(call);
  if (one_row) request_input(call.fc1, shape, 0, threadIdx.x, blockDim.x);
  if (threadIdx.x < 32) group_into_tiles(call, routes);
  __syncthreads();

  const TileScales<D> scales(m);
  // A block takes consecutive tasks, so it meets few experts and needs few tokens.
  const int total = warp_uniform(control().tiles) * shape.tasks_per_tile.value,
            teams = (total + 1) >> 1;
  const auto first_task = [&](int block) {
    return min(2 * shape.blocks.quotient(teams * block), total);
  };
  const bool paired = call.fused_activation && call.activation.two_ranges();
  const Tasks tasks{first_task(blockIdx.x),
                    first_task(blockIdx.x + 1),
                    shape.tasks_per_tile,
                    paired ? call.activation.gate_row(0, call.inner()) / kPanelRows : 0,
                    m.panels() - 1,
                    paired,
                    call.activation.up_row(0, call.inner()) / kPanelRows};
  const auto rows_wanted = [&](bool of_tokens) {
    if (tasks.begin == tasks.end) return u64(0);
    return rows_of_tiles(tasks.tile(tasks.begin), tasks.tile(tasks.end - 1), shape.top_k,
                         of_tokens);
  };
  if (!one_row) request_inputs(call.fc1, shape, rows_wanted(fetches_tokens));
  commit_copies();
  PanelStream<D> stream(m, shape, control(), tasks, kSplits);
  scales.share();
  wait_for_committed_copies();
  __syncthreads();
  // FC2 reads the ids as soon as it starts, so it may not before the wait above. Any earlier than
  // here, and its weights would overtake ours.
  let_next_kernel_start();
  if constexpr (D::kFp8) round_inputs(call, kFc1, shape, kSplits, rows_wanted(by_token));

  run_tasks(call, kFc1, shape, tasks, stream, by_token, [&](int tile, int row, float (&sum)[4]) {
    if (D::kOperand == Element::F16 || !call.fused_activation) {
      for (int i = 0; i < 2; ++i) {
        const u8* routes = control().routes[tile];
        const int column = lane_index() % 4 * 2 + i;
        if (is_used(routes, column))
          call.fc1.output.row<float2>(routes[column])[row / 2] = {sum[i], sum[i + 2]};
      }
      return;
    }
    float4 up = {sum[2], sum[3], 0, 0};  // as it lies when interleaved
    if (paired) {
      const int warp = warp_index();
      float4& passed =
          reinterpret_cast<float4*>(shared + shape.sums_at)[warp / 2 * 32 + lane_index()];
      sync_warps(1 + warp / 2, 2);
      if (warp % 2) passed = {sum[0], sum[1], sum[2], sum[3]};
      sync_warps(1 + warp / 2, 2);
      if (warp % 2) return;
      up = passed;
    }
    store_activated(call, tile, row, sum, {up.x, up.y, up.z, up.w});
  });
}

template <class D, bool kSplits>
__global__ void __maxnreg__(kRegisters<D>)
    fc2_kernel(const __grid_constant__ LayerCall call, const __grid_constant__ StreamShape shape) {
  const Matrix& m = call.fc2.weights;
  StreamControl& c = control();
  PanelStream<D>::init_barriers(c);
  RouteExperts routes(call, shape.top_k);
  routes.load(call);
  for (int route = threadIdx.x; route < call.routes(); route += blockDim.x) {
    const int token = shape.top_k.quotient(route);
    c.weight_of_route[route] = call.output_weight(token, route - token * call.top_k);
  }
  if (threadIdx.x < 32) group_into_tiles(call, routes);
  __syncthreads();

  const TileScales<D> scales(m);
  const Divisor panels = shape.tasks_per_tile;
  const int first_panel = blockIdx.x * panels.value, columns = panels.value * kPanelRows;
  const Tasks tasks{0,    warp_uniform(c.tiles) * panels.value, panels, first_panel, m.panels() - 1,
                    false};
  PanelStream<D> stream(m, shape, c, tasks, kSplits);
  scales.share();
  const u64 wanted = rows_of_tiles(0, kStreamRoutes, shape.top_k, false);
  wait_for_previous_kernel();
  request_inputs(call.fc2, shape, wanted);
  commit_copies();
  let_next_kernel_start();
  wait_for_committed_copies();
  __syncthreads();

  if constexpr (D::kFp8) round_inputs(call, kFc2, shape, kSplits, wanted);

  float* outputs = reinterpret_cast<float*>(shared + shape.sums_at);  // [route][column]
  run_tasks(call, kFc2, shape, tasks, stream, false, [&](int tile, int row, float (&sum)[4]) {
    for (int i = 0; i < 2; ++i) {
      const int column = lane_index() % 4 * 2 + i;
      float2 pair = {sum[i], sum[i + 2]};
      // Rounded as the tiled kernel has to round it.
      if (call.fc2.output.type == Element::BF16)
        pair = Bf16Pairs::unpack(Bf16Pairs::pack(pair.x, pair.y));
      float* to = outputs + c.routes[tile][column] * columns + row - first_panel * kPanelRows;
      if (is_used(c.routes[tile], column)) *reinterpret_cast<float2*>(to) = pair;
    }
  });
  __syncthreads();

#pragma unroll 1
  for (u32 i = threadIdx.x; i < call.tokens * columns; i += blockDim.x) {
    const int token = panels.quotient(i / kPanelRows), column = i - token * columns,
              row = first_panel * kPanelRows + column;
    float total = 0;
#pragma unroll 4
    for (int route = token * call.top_k; route < (token + 1) * call.top_k; ++route) {
      const float added = fmaf(c.weight_of_route[route], outputs[route * columns + column], total);
      total = c.tile_of_route[route] < 0 ? total : added;
    }
    u8* const out = call.out_row(token);
    if (out && row < m.rows) store_value(call.out.type, out + row * call.out.stride[1], total);
  }
}

}  // namespace

const void* streaming_kernel(int decoder, int fc, bool split) {
  return kernel_for(decoder, [=](auto d) {
    using D = decltype(d);
    // In 16 bits one FC1 serves both cases, since a second for each decoder would slow the build.
    if (fc == kFc1) return split ? fc1_kernel<D, true> : fc1_kernel<D, !D::kFp8>;
    return split ? fc2_kernel<D, D::kFp8> : fc2_kernel<D, false>;
  });
}

}  // namespace moekern::cuda::MOEKERN_ARCH
