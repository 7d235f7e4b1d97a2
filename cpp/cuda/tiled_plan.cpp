#include <cudaTypedefs.h>

#include "cuda/tiled.h"
#include "cuda/tuning.h"

namespace moekern::cuda {
namespace {

int stage_groups(const Matrix& m) { return group_count(stage_columns(m.element()), m.group_shift); }

void lay_out_shared(TiledShape& s, const LayerCall& call, int limit, const Device& device) {
  int scale_bytes = 0, zero_bytes = 0;
  for (int fc = s.first_fc; fc <= s.last_fc; ++fc) {
    const Projection& p = call.projection(fc);
    const Matrix& m = p.weights;
    const int cells = 2 * kBoxPanels * stage_groups(m);
    scale_bytes = greater(scale_bytes, cells * cell_bytes(m.scales));
    zero_bytes = greater(zero_bytes, cells * cell_bytes(m.zeros));
    s.table_bytes =
        greater(s.table_bytes, stage_groups(m) * kPanelRows * decoder_of(p).entry_bytes());
    s.stage_bytes =
        stage_code_bytes(m.element()) + limit * bytes_of(p.input.type) * stage_columns(m.element());
  }
  s.zeros_in_stage = scale_bytes, s.token_scales_in_stage = scale_bytes + zero_bytes;
  s.scale_stage_bytes =
      round_up(s.token_scales_in_stage + call.in_fp8() * limit * sizeof(float), 128);
  if (call.in_fp8()) s.table_bytes = kStagedTokens * kStagedRowBytes / kConsumerWarps;
  const int room = device.shared_bytes - kControlBytes - kConsumerWarps * s.table_bytes;
  // With more weights in flight than it takes to keep HBM busy, it slows down.
  const bool packed = is_packed(call.projection(s.first_fc).weights.element());
  const int enough = packed ? 6 : call.routes() > i64(limit) * call.experts() ? 4 : 3;
  s.stages = lesser(call.variant == kOtherDepth ? (packed ? 4 : kMaxStages) : enough,
                    room / (s.stage_bytes + s.scale_stage_bytes));
  s.scales_at = kControlBytes + s.stages * s.stage_bytes;
  s.tables_at = s.scales_at + s.stages * s.scale_stage_bytes;
  s.shared_bytes = s.tables_at + kConsumerWarps * s.table_bytes;
}

// A box is `bytes` of each of `rows` rows that are `row_step` apart. What lies outside reads as
// zero.
CUtensorMap tensor_map(const View& view, int experts, int total_rows, i64 row_bytes, int bytes,
                       int rows, int row_step, CUtensorMapSwizzle swizzle) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  constexpr int kUnit = sizeof(u64);
  const cuuint64_t sizes[] = {cuuint64_t(row_bytes / kUnit), cuuint64_t(total_rows),
                              cuuint64_t(experts)};
  const cuuint64_t strides[] = {cuuint64_t(view.stride[1]), cuuint64_t(view.stride[0])};
  const cuuint32_t box[] = {cuuint32_t(bytes / kUnit), cuuint32_t(rows * row_step), 1};
  const cuuint32_t steps[] = {1, cuuint32_t(row_step), 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 3, view.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(cudaError_t(result), "cuTensorMapEncodeTiled");
  return map;
}

TensorMaps tensor_maps(const Matrix& m, bool paired, int scale_panels) {
  const auto in_panels = [&](const View& view, int bytes, int panels = kBoxPanels) {
    return tensor_map(view, m.experts, m.scale_panels(), view.stride[1], bytes, panels, 1,
                      CU_TENSOR_MAP_SWIZZLE_NONE);
  };
  TensorMaps maps{};
  if (is_packed(m.element())) {
    maps.codes = in_panels(m.codes, panel_bytes(m.element(), stage_columns(m.element())));
  } else {
    // A thread multiplies two or four adjacent rows. Boxes that skip rows deal them to separate
    // atoms, from which ldmatrix reads without bank conflicts.
    maps.codes = tensor_map(m.codes, m.experts, m.rows, m.columns * m.codes.stride[2], 128,
                            kSliceRows / 4, paired ? 2 : 4, CU_TENSOR_MAP_SWIZZLE_128B);
  }
  if (m.scales)
    maps.scales = in_panels(m.scales, stage_groups(m) * cell_bytes(m.scales), scale_panels);
  if (m.zeros) maps.zeros = in_panels(m.zeros, stage_groups(m) * cell_bytes(m.zeros));
  return maps;
}

}  // namespace

bool uses_wide_fp8(const LayerCall& call) {
  const bool can = call.in_fp8() && call.fc1.weights.element() == Element::E4M3 &&
                   call.fc2.weights.element() == Element::E4M3 && call.fused_activation &&
                   call.activation.gated() && call.inner() % kBlockRows == 0 &&
                   call.fc2.output.type == Element::BF16;
  // With a short FC2 the faster K loop does not make up for cutting an expert's tokens in two.
  const int least_mean = call.inner() <= 256 ? kDecoders[kFp8Decoder].widest : kWideFp8Step;
  const bool pays = call.routes() > i64(least_mean) * call.experts();
  return can && pays != (call.variant == kOtherTiles);
}

int tile_limit(const LayerCall& call, int fc, const Device& device) {
  if (uses_wide_fp8(call)) return kWideFp8Limit;
  const int widest = decoder_of(call.projection(fc)).widest;
  // Twice the mean covers most experts in one tile, and narrow tiles leave room for more stages.
  const int mean = ceil_div(call.routes(), call.experts());
  const int wanted =
      lesser(lesser(2 * mean, call.tokens), call.variant == kOtherTiles ? 128 : widest);
  int limit = width_for(device.hopper, widest, round_up(wanted, kSmallestTileLimit));
  for (; limit > kSmallestTileLimit; limit -= kSmallestTileLimit) {
    TiledShape s{{}, fc, fc};
    lay_out_shared(s, call, limit, device);
    if (has_width(device.hopper, widest, limit) && s.stages >= (device.hopper ? 3 : 2)) break;
  }
  return limit;
}

int cluster_size(const LayerCall& call, int limit, const Device& device) {
  const bool can = device.hopper && !is_packed(call.fc1.weights.element()) &&
                   !is_packed(call.fc2.weights.element());
  const bool pays =
      is_plain(call.fc1.weights.element()) && call.routes() > i64(limit) * call.experts();
  return can && pays != (call.variant == kOtherCluster) ? 2 : 1;
}

TiledShape plan_tiled(const LayerCall& call, int first_fc, int last_fc, int limit, int cluster,
                      const Device& device) {
  constexpr int kWidestBand = 16;
  const int mean = ceil_div(call.routes(), call.experts()), tiles = ceil_div(mean, limit * cluster);
  // Wide FP8 tiles often leave an expert one more than its mean would.
  const int band = uses_wide_fp8(call) ? kWidestBand : lesser(tiles, kWidestBand);
  TiledShape s{{}, first_fc, last_fc};
  for (int fc = first_fc; fc <= last_fc; ++fc) {
    const Matrix& m = call.projection(fc).weights;
    const bool paired = is_paired(call, fc);
    s.slices[fc] = ceil_div(m.rows, kSliceRows);
    // An expert's tiles have to read its weights at the same time, or each goes to HBM.
    const bool at_once = 2 * cluster * tiles * s.slices[fc] <= device.multiprocessors;
    s.band[fc] = call.variant == kWideBands ? kWidestBand : at_once ? 1 : band;
    const bool straddles = paired && call.inner() % kBlockRows != 0;
    s.scale_panels[fc] = m.panel_shift ? 1 + straddles : kBoxPanels;
    if (device.hopper) s.maps[fc] = tensor_maps(m, paired, s.scale_panels[fc]);
  }
  s.span = (call.inner() <= 256 ? 2 : 1) * (call.variant == kLongJobs ? 2 : 1);
  s.cluster = cluster;
  // Row-major weights come half a fetch at a time, and many results would push out the other half.
  constexpr i64 kFewResults = 3 << 20;
  const bool survives = is_packed(call.projection(first_fc).weights.element()) ||
                        call.routes() * i64(call.hidden()) < kFewResults;
  s.read_once = survives != (call.variant == kOtherPolicy);
  // Where two projections have different tile limits, the lesser may not be a width of this one.
  const int widest = decoder_of(call.projection(first_fc)).widest;
  lay_out_shared(s, call, width_for(device.hopper, widest, limit), device);
  return s;
}

}  // namespace moekern::cuda
