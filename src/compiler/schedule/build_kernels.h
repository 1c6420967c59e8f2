#pragma once

#include "compiler/schedule/fusion.h"
#include "compiler/schedule/schedule.h"

namespace pumice {

/// A schedule with the kernels of each group and their buffers. Each kernel has a level to itself,
/// and nothing is placed or bound. Throws KernelsRejected.
Schedule build_kernels(const Graph& graph, const Partition& partition, const Fusion& fusion,
                       const DeviceProfile& profile, const std::set<int>& base_tier_ops);

}  // namespace pumice
