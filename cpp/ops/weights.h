// The shape rules of weights, packed and row-major.
#pragma once

#include "ops/checker.h"

namespace moekern {

// `axes` are those of the logical [E, N, K].
Matrix check_weights(Checker& check, const char* name, const Weights& weights, Axes axes,
                     Text why = {}, bool written = false);

CodeMatrix check_codes(Checker& check, const Codes& codes, bool written = false);

// `size` is a group size or kWhole.
int check_group(const Checker& check, Format format, i64 size, i64 columns);

void check_scale_layout(const Checker& check, Format format, ScaleLayout layout);

}  // namespace moekern
