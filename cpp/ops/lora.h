// Validates low-rank adapters.
#pragma once

#include "ops/checker.h"

namespace moekern {

// Sets `call.lora`.
void check_lora(Checker& check, const Batch& batch, Axis tokens, LayerCall& call);

}  // namespace moekern
