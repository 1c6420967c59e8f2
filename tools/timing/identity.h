#pragma once

#include "reports/json.h"
#include "runtime/blueprint.h"

namespace pumice::perf {

using reports::Json;

/// Of the GPU that a model was planned for, or else of this machine's processor.
Json device_identity(const Blueprint& blueprint);

}  // namespace pumice::perf
