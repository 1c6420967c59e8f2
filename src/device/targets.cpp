// docs/devices.md says where each profile's figures come from.
#include "device/targets.h"

namespace pumice {

const std::vector<DeviceProfile>& built_in_targets() {
  constexpr int64_t kKiB = 1024;
  constexpr int64_t kGiB = kKiB * kKiB * kKiB;
  static const std::vector<DeviceProfile> targets{
      {.name = "android-baseline", .type = "integrated", .cores = 2},
      {.name = "nvidia-hopper",
       .vendor = "NVIDIA",
       .architecture = "hopper",
       .type = "discrete",
       .vulkan_version = "1.3",
       .cores = 132,
       .subgroup_size = 32,
       .min_subgroup_size = 32,
       .max_subgroup_size = 32,
       .matrix_shapes = {{16, 16, 16}, {16, 8, 16}, {16, 8, 8}},
       .limits = {.workgroup_invocations = 1024,
                  .shared_memory_bytes = 48 * kKiB,
                  .storage_buffers = 1 << 20,
                  .binding_bytes = 4 * kGiB - 1,
                  .allocation_bytes = 4 * kGiB - 2 * kKiB * kKiB,
                  .push_constant_bytes = 256,
                  .binding_alignment = 16},
       .features = {true, true, true, true},
       .tuning = {.flops_per_submission = 132 * 2e10}},
  };
  return targets;
}

}  // namespace pumice
