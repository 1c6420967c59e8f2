#pragma once

#include "vulkan/adapter.h"

namespace pumice::vulkan {

/// The adapter's profile, less each tier whose test the device fails. Vulkan leaves a fragment's
/// layout and the rounding of halves to the driver, so they are never taken on trust.
DeviceProfile proven_profile(const Adapter& adapter);

}  // namespace pumice::vulkan
