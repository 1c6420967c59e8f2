#pragma once

#include <functional>

#include "backends/vulkan/adapter.h"

namespace pumice {

/// The adapter's profile, less each tier whose test the device fails. Vulkan leaves a fragment's
/// layout and the rounding of halves to the driver, so they are never taken on trust. `warn`
/// hears of a test that could not even be run.
DeviceProfile proven_profile(const vulkan::Adapter& adapter,
                             const std::function<void(const std::string&)>& warn);

}  // namespace pumice
