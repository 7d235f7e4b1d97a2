// Other plans than the rule's, and the choice among them by timing.
#pragma once

#include <functional>

#include "core/backend.h"

namespace moekern::cuda {

// Each changes one choice of the rule.
enum Variant {
  kRule,
  kNeverStream,
  kOtherCluster,
  kOtherTiles,  // or for one token in FP8, whole rows
  kOtherPolicy,
  kOtherDepth,
  kLongJobs,
  kWideBands
};
static_assert(kWideBands + 1 == kVariants);

// `launch` puts the same work on a queue with any variant.
int time_variants(Queue queue, const std::function<void(int variant, Queue)>& launch);

}  // namespace moekern::cuda
