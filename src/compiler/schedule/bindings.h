#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Gives each kernel its bindings and push constants. Throws KernelsRejected if they exceed the
/// device's limits.
void bind_kernels(Schedule& schedule, const Graph& graph, const DeviceProfile& profile);

}  // namespace pumice
