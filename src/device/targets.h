#pragma once

#include <vector>

#include "device/profile.h"

namespace pumice {

const std::vector<DeviceProfile>& built_in_targets();

}  // namespace pumice
