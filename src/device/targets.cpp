// docs/devices.md says where each file of targets/ comes from.
#include "device/targets.h"

#include <nlohmann/json.hpp>

#include "embedded_targets.h"

namespace pumice {

const std::vector<DeviceProfile>& built_in_targets() {
  static const std::vector<DeviceProfile> targets = [] {
    const nlohmann::json files = nlohmann::json::parse(embedded::targets);
    std::vector<DeviceProfile> all;
    for (const auto& [name, file] : files.items()) {
      all.push_back(parse_profile(file.dump()));
      all.back().name = name;
    }
    return all;
  }();
  return targets;
}

}  // namespace pumice
