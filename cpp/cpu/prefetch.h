// Fetches the next unit's weights while this one is multiplied. Memory runs at full speed only if
// it is read in order and at an even pace: bursts of prefetches lose a quarter of its bandwidth.
#pragma once

#include "core/matrix.h"

namespace moekern::cpu {

// Prefetches at a steady stride, from inside a kernel's loop.
struct Pace {
  const u8* next = nullptr;
  i64 stride = 0;

  MOEKERN_INLINE void step() {
    __builtin_prefetch(next, 0, 2);
    next += stride;
  }
};

// Prefetches a small array in equal portions.
class Portions {
 public:
  Portions() = default;
  MOEKERN_INLINE Portions(const u8* begin, i64 bytes, int portions)
      : next_(begin), end_(begin + bytes), bytes_(round_up(ceil_div(bytes, portions), 64)) {}

  MOEKERN_INLINE void step() {
    const u8* line = next_;
    for (const u8* stop = line + lesser<i64>(bytes_, end_ - line); line < stop; line += 64) {
      __builtin_prefetch(line, 0, 2);
    }
    next_ = line;
  }

 private:
  const u8 *next_ = nullptr, *end_ = nullptr;
  i64 bytes_ = 0;
};

}  // namespace moekern::cpu
