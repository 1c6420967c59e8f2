#include "tools/timing/architectures.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "runtime/devices.h"

namespace pumice::perf {

std::string architecture_of(const DeviceProfile& device) {
  const std::map<std::string, std::string> prefixes{
      {"NVIDIA", "nvidia-"}, {"AMD", "amd-"}, {"Intel", "intel-"}};
  return (prefixes.contains(device.vendor) ? prefixes.at(device.vendor) : "") + device.architecture;
}

bool is_only_a_profile(const std::string& name) {
  return std::ranges::count(built_in_target_names(), name) != 0 &&
         architecture_of(load_target(name)) != name;
}

void check_architecture(const std::string& name, const std::vector<std::string>& declared) {
  std::set<std::string> known(declared.begin(), declared.end());
  known.insert(kCpuArchitecture);
  for (const std::string& target : built_in_target_names()) known.insert(target);
  if (known.contains(name)) return;  // Starting Vulkan takes a while.
  for (const DeviceProfile& device : device_profiles()) known.insert(architecture_of(device));
  if (known.contains(name)) return;
  fail(
      "there is no architecture \"{}\". The known ones are {}, and a suite can name more under "
      "`architectures`",
      name, fmt::join(known, ", "));
}

}  // namespace pumice::perf
