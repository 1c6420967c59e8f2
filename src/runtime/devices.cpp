#include "runtime/devices.h"

#include <algorithm>
#include <cctype>

#include "base/fail.h"
#include "runtime/self_tests.h"

namespace pumice {
namespace {

using vulkan::Adapter;

std::string lower_case(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

const std::vector<Adapter>& usable_adapters() {
  vulkan::require_no_fork();  // where the list is still there
  return vulkan::adapters();
}

const Adapter& find_named(const std::string& wanted) {
  const std::vector<Adapter>& all = usable_adapters();
  const bool is_index =
      wanted.size() <= 2 && wanted.find_first_not_of("0123456789") == std::string::npos;
  std::vector<std::string> names;
  for (const Adapter& adapter : all) {
    if (is_index ? std::stoull(wanted) == names.size()
                 : lower_case(adapter.profile.name).find(lower_case(wanted)) != std::string::npos) {
      return adapter;
    }
    names.push_back(fmt::format("{}: {}", names.size(), adapter.profile.name));
  }
  if (names.empty()) fail<DeviceError>("no device matches \"{}\": Vulkan lists none", wanted);
  fail<DeviceError>("no device matches \"{}\". The devices are {}", wanted, fmt::join(names, "; "));
}

const Adapter& find_best() {
  const auto rank = [](const Adapter& adapter) {
    const DeviceProfile& profile = adapter.profile;
    return std::tuple(profile.type != "software", profile.type == "discrete",
                      profile.features.cooperative_matrix, profile.memory_bytes);
  };
  const std::vector<Adapter>& all = usable_adapters();
  if (all.empty()) fail<DeviceError>("Vulkan lists no device");
  const Adapter& best = *std::ranges::max_element(all, {}, rank);
  if (best.profile.type == "software") {
    fail<DeviceError>("the only device, {}, is a software driver, which is used when named",
                      best.profile.name);
  }
  return best;
}

}  // namespace

void note(const Options& options, const std::string& message) {
  if (options.on_note) return options.on_note(message);
  fmt::print(stderr, "pumice: {}\n", message);
}

std::vector<DeviceProfile> device_profiles(std::string* why_none) {
  std::vector<DeviceProfile> profiles;
  try {
    for (const Adapter& adapter : vulkan::adapters()) profiles.push_back(adapter.profile);
  } catch (const DeviceError& error) {
    if (why_none) *why_none = error.what();
  }
  return profiles;
}

bool asks_for_cpu(const Options& options) {
  if (options.device == "cpu" && options.compute_units == ComputeUnits::GpuOnly)
    fail("the device is cpu, but compute_units is gpu_only");
  return options.device == "cpu" || options.compute_units == ComputeUnits::CpuOnly;
}

const Adapter* choose_adapter(const Options& options) {
  if (!options.target.empty()) load_target(options.target);  // A wrong one is an error on any unit.
  if (asks_for_cpu(options)) return nullptr;
  if (!options.device.empty()) return &find_named(options.device);
  try {
    return &find_best();
  } catch (const DeviceError& error) {
    if (options.compute_units == ComputeUnits::GpuOnly)
      fail<DeviceError>("no GPU: {}", error.what());
    note(options, fmt::format("no GPU, so the CPU is used ({})", error.what()));
    return nullptr;
  }
}

DeviceProfile profile_for(const Adapter& adapter, const Options& options) {
  const DeviceProfile profile =
      proven_profile(adapter, [&](const std::string& text) { note(options, text); });
  return options.target.empty() ? profile : restrict_to(profile, load_target(options.target));
}

}  // namespace pumice
