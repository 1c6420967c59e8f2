#pragma once

#include "backends/vulkan/adapter.h"
#include "pumice/options.h"

namespace pumice {

void note(const Options& options, const std::string& message);

/// None if Vulkan cannot start; `why_none` then gets the reason.
std::vector<DeviceProfile> device_profiles(std::string* why_none = nullptr);

/// Whether they name it as the device, or allow no other unit.
bool asks_for_cpu(const Options& options);

/// The GPU that `options` ask for, or null for the CPU. Throws DeviceError if one is required
/// and missing.
const vulkan::Adapter* choose_adapter(const Options& options);

/// The adapter's profile, kept within the target of `options`.
DeviceProfile profile_for(const vulkan::Adapter& adapter, const Options& options);

}  // namespace pumice
