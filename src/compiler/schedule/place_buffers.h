#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Gives weights, state and fault records their allocations and offsets. What `placed` has already
/// stays where it is. Activations depend on the sizes of a call, and are left to `plan_memory`.
void place_buffers(Schedule& schedule, const Graph& graph, const DeviceProfile& profile,
                   const Layout& placed);

}  // namespace pumice
