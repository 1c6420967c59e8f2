#pragma once

#include <cstdint>

#include "device/profile.h"

namespace pumice {

/// What a driver says about its hardware, beyond limits and features. Zero means "not said".
struct DriverReport {
  uint32_t vendor_id = 0;
  uint32_t device_id = 0;
  uint32_t driver_id = 0;  // a VkDriverId
  uint32_t driver_version = 0;
  int cores = 0;
  int waves_per_core = 0;  // NVIDIA: warps per SM. AMD: wavefronts per SIMD
  bool fast_int8_dot = false;
  bool fast_mixed_int8_dot = false;
  bool has_float8 = false;
};

/// Fills in the vendor, architecture, cores, costs and tuning, and turns off what is known to be
/// slow or broken. This is the only place that looks at a vendor id.
void identify(const DriverReport& report, DeviceProfile& profile);

}  // namespace pumice
