#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/vulkan/api.h"
#include "device/profile.h"

namespace pumice::vulkan {

class Device;

/// Memory that is imported starts and ends at multiples of this.
constexpr size_t kImportAlignment = 1 << 16;

/// A physical device that Pumice can use.
struct Adapter {
  std::shared_ptr<const Api> api;
  VkPhysicalDevice handle;
  DeviceProfile profile;
  uint32_t queue_family;
  uint32_t queue_count;
  uint32_t timestamp_bits;
  double nanoseconds_per_tick;
  bool is_portability_subset;
  /// False where subgroups have one size, which then cannot be asked for.
  bool takes_subgroup_size;
  bool has_pipeline_statistics;
  /// The caller's device, if this is the adapter of one. No other may then be opened.
  Device* borrowed = nullptr;

  /// Throws DeviceError in a fork.
  const Api& vk() const {
    require_no_fork();
    return *api;
  }
};

/// In the driver's order. Throws DeviceError if Vulkan cannot start.
const std::vector<Adapter>& adapters();

/// How the caller made a device. Pumice uses nothing that this did not enable.
struct Creation {
  uint32_t api_version;  // of the instance
  uint32_t queue_family;
  const VkDeviceCreateInfo& info;
};
/// Throws DeviceError if Pumice cannot use it.
Adapter adapter_within(const Api& api, VkPhysicalDevice handle, const Creation& creation);

}  // namespace pumice::vulkan
