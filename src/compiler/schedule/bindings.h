#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Gives the kernel its bindings and push constants. Fails if they exceed the device's limits.
void bind_tensors(Kernel& kernel, const std::vector<Buffer>& buffers, const DeviceProfile& profile);

}  // namespace pumice
