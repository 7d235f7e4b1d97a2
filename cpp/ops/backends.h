// Finds the code that serves a device.
#pragma once

#include "core/backend.h"

namespace moekern {

const Backend& cpu_backend();

// Loads the plug-in on first use, and throws if there is none that this machine can run.
const Backend& cuda_backend();

}  // namespace moekern
