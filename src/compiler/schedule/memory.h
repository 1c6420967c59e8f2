#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Activations share memory unless they are alive in the same level, so that reuse adds no barrier.
enum class Fit : uint8_t {
  Tight,
  Roomy,    ///< Each has room to grow, so that the plan holds other sizes too.
  KeepAll,  ///< None share, and every value can be read afterwards.
};

/// The grids are left to be filled in. Throws KernelsRejected if a binding is beyond the device's
/// range. The `resident` uploads and downloads come from the device, or stay there.
CommandList plan_memory(const Schedule& schedule, const DeviceProfile& profile, const Sizes& sizes,
                        Fit fit = Fit::Tight, const std::set<BufferId>& resident = {});

}  // namespace pumice
