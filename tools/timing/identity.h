#pragma once

#include "compiler/executable.h"
#include "reports/json.h"

namespace pumice::perf {

using reports::Json;

/// Of the GPU that a model was planned for, or else of this machine's processor.
Json device_identity(const Executable& executable);

}  // namespace pumice::perf
