#include "cuda/streaming.h"

#include <utility>

namespace moekern::cuda {
namespace {

constexpr int kLongestChunk = 4;  // in granules
constexpr int kLeastChunksPerTask = 7;
// Bytes in flight per SM: under the first HBM idles, and the second has nothing left to gain.
constexpr int kLeastRing = 40 << 10, kAmpleRing = 104 << 10;

class ShapePlanner {
 public:
  ShapePlanner(const LayerCall& call, int fc, const Device& device)
      : m_(call.projection(fc).weights), granule_(granule_columns(m_.element())) {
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
    shape_.warps = round_up(ceil_div(tasks_, ceil_div(tasks_, kStreamWarps)), 2);

    const int inputs = fc == kFc2 || call.input_per_row() ? call.routes() : call.tokens;
    const DecoderKind& kind = kDecoders[find_decoder(m_, call.projection(fc).input.type)];
    shape_.input_stride = 2 * round_up(m_.columns, granule_) + 16;  // spreads rows over the banks
    shape_.table_bytes =
        group_count(granule_, m_.group_shift) * kPanelRows / 2 * kind.entry_bytes();
    i64 end = round_up(sizeof(StreamControl), 128);
    const auto take = [&](i64 bytes) { return std::exchange(end, round_up(end + bytes, 128)); };
    shape_.inputs_at = take(i64(inputs) * shape_.input_stride);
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
    for (int warps = shape_.warps; warps > 0; warps -= 2) {
      // Long chunks spread the cost of a request, but a warp idles until its first has arrived, and
      // it takes three to keep the ring from running dry.
      for (int most = greater(lesser(granules() / kLeastChunksPerTask, kLongestChunk), 1); most > 0;
           --most) {
        const int chunks_per_task = ceil_div(granules(), most);
        StreamShape s = with_chunks(ceil_div(granules(), chunks_per_task));
        const int chunks = ceil_div(tasks_, warps) * chunks_per_task;
        s.warps = warps;
        s.depth = lesser(lesser(chunks, kStreamDepth), ring_bytes / warps / s.chunk_bytes);
        s.shared_bytes = s.rings_at + warps * s.depth * s.chunk_bytes;
        if (s.depth >= lesser(chunks, most > 1 ? 3 : 2)) return s;
      }
    }
    return std::nullopt;
  }

 private:
  int granules() const { return ceil_div(m_.columns, granule_); }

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
  int granule_, tasks_;
  StreamShape shape_{};
};

}  // namespace

std::optional<StreamPlan> plan_streaming(const LayerCall& call, const Device& device) {
  const bool tensor_cores =
      call.fc1.input.type != Element::F32 && call.fc2.input.type != Element::F32;
  if (!tensor_cores || call.routes() > kStreamRoutes) return std::nullopt;
  const ShapePlanner first(call, kFc1, device), second(call, kFc2, device);

  // If both kernels fit an SM, FC2 fetches its weights while FC1 is still running.
  constexpr int kReservedPerBlock = 1 << 10;
  const int room = device.shared_bytes - kReservedPerBlock;
  const int shared = room - first.fixed_bytes() - second.fixed_bytes();
  const bool together = device.dependent_launch && shared >= 3 * kLeastRing;
  const int ring1 = together ? greater<i64>(shared / 2, shared - second.whole_bytes())
                             : room - first.fixed_bytes();
  auto fc1 = first.fit(lesser(ring1, kAmpleRing));
  if (!fc1) return std::nullopt;
  // Two blocks of FC1 on one SM would leave another SM idle.
  if (device.dependent_launch)
    fc1->shared_bytes = greater(fc1->shared_bytes, device.shared_bytes / 2 + 128);
  int ring2 = room - second.fixed_bytes();
  if (together && ring2 - fc1->shared_bytes >= kLeastRing) ring2 -= fc1->shared_bytes;
  const auto fc2 = second.fit(lesser(ring2, kAmpleRing));
  if (!fc2) return std::nullopt;
  return StreamPlan{*fc1, *fc2};
}

}  // namespace moekern::cuda
