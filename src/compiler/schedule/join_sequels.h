#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Makes a depthwise convolution or a pool the Sequel of the small product before it, which saves a
/// barrier. Each level must still have one kernel.
void join_sequels(Schedule& schedule, const DeviceProfile& profile,
                  const std::set<int>& unfused_ops);

}  // namespace pumice
