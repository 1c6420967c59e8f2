#pragma once

#include "vulkan/adapter.h"

namespace pumice::vulkan {

/// The adapter's profile, less the matrix_registers tier if the device fails its test. Vulkan
/// leaves a fragment's layout to the driver, so it is never taken on trust.
DeviceProfile proven_profile(const Adapter& adapter);

}  // namespace pumice::vulkan
