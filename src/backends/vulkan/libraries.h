#pragma once

#include <string>
#include <vector>

#include "base/os/system.h"

namespace pumice::vulkan {

/// The libraries that may give Vulkan on a system, best first.
std::vector<std::string> library_names(os::System system = os::kSystem);

}  // namespace pumice::vulkan
