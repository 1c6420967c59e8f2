// The names that suites have for kinds of device, in the style of the built-in targets.
#pragma once

#include <string>
#include <vector>

#include "device/profile.h"

namespace pumice::perf {

constexpr const char* kCpuArchitecture = "cpu";

/// "nvidia-hopper", "adreno", "llvmpipe".
std::string architecture_of(const DeviceProfile& device);

/// Whether `name` is a built-in target that no device is, which can only be planned for.
bool is_only_a_profile(const std::string& name);

/// Fails unless `name` is a built-in target, the CPU, one of `declared`, or a device's that is
/// here.
void check_architecture(const std::string& name, const std::vector<std::string>& declared);

}  // namespace pumice::perf
