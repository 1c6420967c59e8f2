// The optional features of Vulkan that Pumice's tiers stand on.
#pragma once

#include "backends/vulkan/api.h"

namespace pumice::vulkan {

struct DeviceFeatures {
  bool storage_16_bit = false;
  bool storage_8_bit = false;
  bool float16 = false;
  bool memory_model = false;  // at the scope of the device too
  bool full_subgroups_of_fixed_size = false;
  bool device_addresses = false;
  bool pipeline_statistics = false;
  bool maintenance4 = false;
  bool cooperative_matrix = false;
  bool bfloat16_matrices = false;
  bool integer_dot = false;
};

/// Those that a pNext chain sets, in the structs of a Vulkan version or in those of an extension.
DeviceFeatures features_in(const void* chain);

}  // namespace pumice::vulkan
