#include "cuda/streaming.h"

#include <utility>

#include "cuda/tuning.h"

namespace moekern::cuda {
namespace {

constexpr int kLongestChunk = 4;  // in granules
constexpr int kLeastChunksPerTask = 7;
constexpr int kMostParts = 8, kLeastPart = 4;  // granules, if K is split
// Bytes in flight per SM: under the first HBM idles, and the second has nothing left to gain.
constexpr int kLeastRing = 40 << 10, kAmpleRing = 104 << 10;
constexpr int kShortRing = 64 << 10;  // enough where nothing is decoded

class ShapePlanner {
 public:
  ShapePlanner(const LayerCall& call, int fc, const Device& device)
      : m_(call.projection(fc).weights),
        granule_(granule_columns(m_.element())),
        fp8_(call.in_fp8()) {
    const int tiles = call.tokens == 1 ? call.routes() : lesser(call.routes(), call.experts()),
              team = fc == kFc1 ? 2 : 1;
    if (fc == kFc1) {
      const int teams = ceil_div(tiles * m_.panels(), team);
      shape_.blocks = Divisor(lesser(device.multiprocessors, teams));
      shape_.tasks_per_tile = Divisor(m_.panels());
      tasks_ = team * ceil_div(teams, shape_.blocks.value);
    } else {
      shape_.tasks_per_tile = Divisor(ceil_div(m_.panels(), device.multiprocessors));
      shape_.blocks = Divisor(ceil_div(m_.panels(), shape_.tasks_per_tile.value));
      tasks_ = tiles * shape_.tasks_per_tile.value;
    }
    shape_.top_k = Divisor(call.top_k);
    // As few rounds of tasks as possible, all of them full. Warps come in pairs, which also gives
    // every tile a thread.
    const int most_warps = fp8_ ? kFp8StreamWarps : kStreamWarps;
    takers_ = round_up(ceil_div(tasks_, ceil_div(tasks_, most_warps)), 2);
    if (fp8_ && tasks_ > most_warps) takers_ = round_up(takers_, 4);
    const int inputs = fc == kFc2 || call.input_per_row() ? call.routes() : call.tokens;
    const bool splits = fp8_ ? call.tokens == 1 && call.variant != kOtherTiles
                             : fc == kFc1 && !call.batch_invariant;
    const int most_parts =
        lesser(fp8_ ? kFp8StreamRoutes / inputs : kMostParts, most_warps / round_up(tasks_, 2));
    parts_ = splits ? greater(lesser(most_parts, granules() / kLeastPart), 1) : 1;
    shape_.warps = warps_for(takers_, parts_);

    const DecoderKind& kind = decoder_of(call.projection(fc));
    shape_.input_stride = 2 * round_up(m_.columns, granule_) + 16;  // spreads rows over the banks
    shape_.table_bytes =
        group_count(granule_, m_.group_shift) * kPanelRows / 2 * kind.entry_bytes();
    i64 end = round_up(sizeof(StreamControl), 128);
    const auto take = [&](i64 bytes) { return std::exchange(end, round_up(end + bytes, 128)); };
    shape_.inputs_at = take(i64(fp8_ && fc == kFc1 ? call.tokens : inputs) * shape_.input_stride);
    if (fp8_) {
      shape_.input_rows = inputs, shape_.groups = Divisor(2 * granules());
      // The wgmma reads 16 rows however many there are, and each part may be a chunk too long.
      const int padded = granules() + (parts_ > 1 ? parts_ * kLongestChunk : 0);
      shape_.codes_at = take(i64(inputs) * padded * granule_ + 16 * kFp8StreamRoutes);
      shape_.input_scales_at = take(2 * granules() * kFp8StreamRoutes * sizeof(float));
      if (parts_ > 1) shape_.kept_at = take(takers_ * 2 * granules() * sizeof(KeptGroup));
    }
    const int sums =
        fc == kFc1 ? shape_.warps * kStreamTileRows : call.routes() * shape_.tasks_per_tile.value;
    shape_.sums_at = take(sums * kPanelRows * sizeof(float));
    shape_.tables_at = take(shape_.warps * shape_.table_bytes);
    shape_.rings_at = lesser<i64>(end, device.shared_bytes);
  }

  int fixed_bytes() const { return shape_.rings_at; }
  // A ring of this size holds all that a block reads.
  i64 whole_bytes() const { return i64(tasks_) * granules() * with_chunks(1).chunk_bytes; }

  std::optional<StreamShape> fit(int ring_bytes) const {
    if (ring_bytes < lesser<i64>(kLeastRing, whole_bytes())) return std::nullopt;
    // The split is given up before any taker, since in FP8 it allows one task for each.
    for (int parts = parts_; parts > 1; --parts) {
      if (auto s = with_rings(takers_, parts, ring_bytes)) return s;
    }
    for (int takers = takers_; takers > 0; takers = fp8_ ? (takers - 1) / 4 * 4 : takers - 2) {
      if (auto s = with_rings(takers, 1, ring_bytes)) return s;
    }
    return std::nullopt;
  }

 private:
  int granules() const { return ceil_div(m_.columns, granule_); }

  // In FP8, spare warps fill the warpgroups and help to round the inputs.
  int warps_for(int takers, int parts) const { return fp8_ ? kFp8StreamWarps : takers * parts; }

  std::optional<StreamShape> with_rings(int takers, int parts, int ring_bytes) const {
    // Long chunks spread the cost of a request, but a warp idles until its first has arrived, and
    // it takes three to keep the ring from running dry.
    const int part = ceil_div(granules(), parts);
    for (int most = greater(lesser(part / kLeastChunksPerTask, kLongestChunk), 1); most > 0;
         --most) {
      const int chunks_per_task = ceil_div(part, most);
      StreamShape s = with_chunks(ceil_div(part, chunks_per_task));
      s.part_columns = chunks_per_task * s.chunk_columns;
      s.parts = ceil_div(m_.columns, s.part_columns);
      s.code_rows = s.input_rows * s.parts, s.part_groups = Divisor(s.part_columns / kFp8Group);
      s.takers = Divisor(takers), s.warps = warps_for(takers, s.parts);
      const int chunks = ceil_div(tasks_, takers) * chunks_per_task, rings = takers * s.parts;
      s.depth = lesser(lesser(chunks, kStreamDepth), ring_bytes / rings / s.chunk_bytes);
      s.shared_bytes = s.rings_at + rings * s.depth * s.chunk_bytes;
      if (s.depth >= lesser(chunks, most > 1 ? 3 : 2)) return s;
    }
    return std::nullopt;
  }

  StreamShape with_chunks(int granules) const {
    StreamShape s = shape_;
    s.chunk_columns = granules * granule_;
    const auto bytes_for = [&](int columns) {
      const int groups = group_count(columns, m_.group_shift);
      return ChunkBytes{panel_bytes(m_.element(), round_up(columns, kSlabColumns)),
                        groups * cell_bytes(m_.scales), groups * cell_bytes(m_.zeros)};
    };
    s.whole_chunk = bytes_for(s.chunk_columns);
    s.last_chunk = bytes_for((m_.columns - 1) % s.chunk_columns + 1);
    s.scales_in_chunk = s.whole_chunk.codes;
    s.zeros_in_chunk = s.scales_in_chunk + s.whole_chunk.scales;
    s.chunk_bytes =
        round_up(s.zeros_in_chunk + s.whole_chunk.zeros, is_packed(m_.element()) ? 16 : 128);
    return s;
  }

  const Matrix& m_;
  int granule_;
  bool fp8_;
  int tasks_, takers_, parts_;
  StreamShape shape_{};
};

}  // namespace

std::optional<StreamPlan> plan_streaming(const LayerCall& call, const Device& device) {
  const bool tensor_cores =
      call.fc1.input.type != Element::F32 && call.fc2.input.type != Element::F32;
  if (!tensor_cores || call.routes() > kStreamRoutes || call.variant == kNeverStream)
    return std::nullopt;
  // In FP8 these kernels round their own inputs, which they take in 16 bits.
  const bool suits_fp8 = call.routes() <= kFp8StreamRoutes && call.fused_activation &&
                         bits_of(call.x.type) == 16 && call.reads_x_in_place();
  if (call.in_fp8() && !suits_fp8) return std::nullopt;
  const ShapePlanner first(call, kFc1, device), second(call, kFc2, device);

  // If both kernels fit an SM, FC2 fetches its weights while FC1 is still running.
  constexpr int kReservedPerBlock = 1 << 10;
  const int room = device.shared_bytes - kReservedPerBlock;
  const int shared = room - first.fixed_bytes() - second.fixed_bytes();
  const bool together = device.dependent_launch && shared >= 3 * kLeastRing;
  const int ring1 = together ? greater<i64>(shared / 2, shared - second.whole_bytes())
                             : room - first.fixed_bytes();
  const bool plain = is_plain(call.fc1.weights.element());
  const int ample = plain != (call.variant == kOtherDepth) ? kShortRing : kAmpleRing;
  auto fc1 = first.fit(lesser(ring1, ample));
  if (!fc1) return std::nullopt;
  // Two blocks of FC1 on one SM would leave another SM idle.
  if (device.dependent_launch)
    fc1->shared_bytes = greater(fc1->shared_bytes, device.shared_bytes / 2 + 128);
  int ring2 = room - second.fixed_bytes();
  if (together && ring2 - fc1->shared_bytes >= kLeastRing) ring2 -= fc1->shared_bytes;
  const auto fc2 = second.fit(lesser(ring2, ample));
  if (!fc2) return std::nullopt;
  return StreamPlan{*fc1, *fc2};
}

}  // namespace moekern::cuda
