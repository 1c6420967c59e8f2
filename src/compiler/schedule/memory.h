#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Activations share memory unless they are alive in the same level, so that reuse adds no
/// barrier. With `keep_all` none do, and every value can be read afterwards.
/// The grids are left to be filled in. Throws KernelsRejected if a binding is beyond the device's
/// range.
CommandList plan_memory(const Schedule& schedule, const DeviceProfile& profile, const Sizes& sizes,
                        bool keep_all = false);

}  // namespace pumice
