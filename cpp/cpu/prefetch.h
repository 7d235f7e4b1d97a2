// Fetches the next unit's weights while this one is multiplied. Reading memory in order, at an
// even pace, keeps it busy whatever order the kernel then uses the lines in.
#pragma once

#include "cpu/decoders.h"

namespace moekern::cpu::MOEKERN_ISA {

class Prefetcher {
 public:
  Prefetcher() = default;

  // Spreads the unit over `steps` calls.
  MOEKERN_INLINE Prefetcher(const Unit& unit, int steps) {
    const Matrix& m = unit.matrix;
    const int panel = unit.panel(0), panels = unit.panel(kUnitPanels - 1) + 1 - panel;
    const auto in_panels = [&](const View& view) {
      return view ? Stream(view.at(unit.expert, panel), panels * view.stride[1], steps) : Stream();
    };
    const i64 row_bytes = i64(m.columns) * bytes_of(m.element());
    if (is_packed(m.element())) {
      codes_ = in_panels(m.codes);
    } else if (m.codes.stride[1] == row_bytes) {
      const int rows = lesser(m.rows - unit.first_row, kUnitRows);
      codes_ = Stream(m.codes.at(unit.expert, unit.first_row), rows * row_bytes, steps);
    }
    scales_ = in_panels(m.scales), zeros_ = in_panels(m.zeros);
  }

  MOEKERN_INLINE void operator()() { codes_.advance(), scales_.advance(), zeros_.advance(); }

 private:
  struct Stream {
    const u8 *next = nullptr, *end = nullptr;
    i64 step = 0;

    Stream() = default;
    MOEKERN_INLINE Stream(const u8* begin, i64 bytes, int steps)
        : next(begin), end(begin + bytes), step(round_up(ceil_div(bytes, steps), 64)) {}

    MOEKERN_INLINE void advance() {
      const u8* line = next;
      for (const u8* stop = line + lesser<i64>(step, end - line); line < stop; line += 64) {
        __builtin_prefetch(line, 0, 2);
      }
      next = line;
    }
  };

  Stream codes_, scales_, zeros_;
};

}  // namespace moekern::cpu::MOEKERN_ISA
