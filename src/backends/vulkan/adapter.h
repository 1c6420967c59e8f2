#pragma once

#include <string>
#include <vector>

#include "backends/vulkan/api.h"
#include "device/profile.h"

namespace pumice::vulkan {

/// A physical device that Pumice can use.
struct Adapter {
  VkPhysicalDevice handle;
  DeviceProfile profile;
  uint32_t queue_family;
  uint32_t timestamp_bits;
  double nanoseconds_per_tick;
  bool is_portability_subset;
};

/// In the driver's order. Throws DeviceError if Vulkan cannot start.
const std::vector<Adapter>& adapters();

}  // namespace pumice::vulkan
