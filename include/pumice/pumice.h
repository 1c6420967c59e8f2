#pragma once

#include "pumice/device_tensor.h"  // IWYU pragma: export
#include "pumice/error.h"          // IWYU pragma: export
#include "pumice/model.h"          // IWYU pragma: export
#include "pumice/options.h"        // IWYU pragma: export
#include "pumice/plan.h"           // IWYU pragma: export
#include "pumice/tensor.h"         // IWYU pragma: export
