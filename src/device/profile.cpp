#include "device/profile.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/os/paths.h"
#include "device/architectures.h"
#include "device/targets.h"
#include "pumice/error.h"

namespace pumice {

// A field that a file lacks takes its safe default, so older files stay readable.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Limits, workgroup_invocations, workgroups_per_axis,
                                                shared_memory_bytes, storage_buffers, binding_bytes,
                                                allocation_bytes, push_constant_bytes,
                                                binding_alignment)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Features, subgroups, narrow_storage,
                                                cooperative_matrix, float_controls,
                                                matrix_registers, half_rounding, device_addresses,
                                                bfloat16_matrices, workgroup_handoff, integer_dot,
                                                mapped_memory, imported_memory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Core, registers, thread_registers, threads,
                                                shared_memory_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixShape, m, n, k)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Tuning, fast_shared_memory, slow_compiler,
                                                prefers_addresses, flops_per_submission,
                                                emulate_matrix_registers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(DeviceProfile, name, vendor, architecture, type,
                                                driver, driver_version, vulkan_version, uuid,
                                                memory_bytes, cores, subgroup_size,
                                                min_subgroup_size, max_subgroup_size, matrix_shapes,
                                                core, limits, features, tuning, costs, notes)

namespace {

constexpr int kFormatVersion = 1;
constexpr double kLeastCost = 0x1p-40;

void check_plausible(const DeviceProfile& profile) {
  const Limits& limits = profile.limits;
  const Limits least;
  const auto is_power_of_two = [](int64_t n) {
    return n > 0 && n <= 4096 && std::has_single_bit(uint64_t(n));
  };
  const auto is_fragment = [&](const MatrixShape& s) {
    return is_power_of_two(s.m) && is_power_of_two(s.n) && is_power_of_two(s.k) &&
           std::min({s.m, s.n, s.k}) >= 8;
  };
  if (limits.workgroup_invocations < least.workgroup_invocations ||
      limits.shared_memory_bytes < least.shared_memory_bytes ||
      limits.storage_buffers < least.storage_buffers ||
      limits.push_constant_bytes < least.push_constant_bytes ||
      std::min({limits.workgroups_per_axis, limits.binding_bytes, limits.allocation_bytes}) < 1) {
    throw Error("its limits are below what Vulkan guarantees");
  }
  if (!is_power_of_two(limits.binding_alignment) || !is_power_of_two(profile.subgroup_size) ||
      profile.cores < 1 || !std::ranges::all_of(profile.matrix_shapes, is_fragment)) {
    throw Error("its alignment, subgroup size, core count or matrix shapes are impossible");
  }
  const Core& core = profile.core;
  if (std::min({core.registers, core.thread_registers, core.threads, core.shared_memory_bytes}) < 1)
    throw Error("each figure of its core must be positive");
  for (const auto& [name, cost] : profile.costs) {
    if (!(cost >= kLeastCost && cost <= 1 / kLeastCost))
      throw Error(fmt::format("its cost {} is {}, and must be from {} to {}", name, cost,
                              kLeastCost, 1 / kLeastCost));
  }
  if (profile.features.cooperative_matrix &&
      (profile.matrix_shapes.empty() || !profile.features.subgroups)) {
    throw Error("cooperative_matrix needs subgroups and matrix_shapes");
  }
}

}  // namespace

DeviceProfile parse_profile(const std::string& json) {
  nlohmann::json document = nlohmann::json::parse(json);
  if (document.value("format_version", kFormatVersion) > kFormatVersion) {
    throw Error("it was written by a later release");
  }
  if (document.contains("devices")) {
    if (document["devices"].empty()) throw Error("it lists no device");
    document = nlohmann::json(document["devices"].at(0));
  }
  if (!document.contains("limits")) throw Error("it has no limits");
  const Architecture& typical = find_architecture(document.value("architecture", ""));
  nlohmann::json whole{{"core", typical.core}, {"costs", costs_of(typical)}};
  whole.update(document, /*merge_objects=*/true);
  const auto profile = whole.get<DeviceProfile>();
  check_plausible(profile);
  return profile;
}

DeviceProfile restrict_to(DeviceProfile device, const DeviceProfile& target) {
  for (const auto limit :
       {&Limits::workgroup_invocations, &Limits::workgroups_per_axis, &Limits::shared_memory_bytes,
        &Limits::storage_buffers, &Limits::binding_bytes, &Limits::allocation_bytes,
        &Limits::push_constant_bytes}) {
    device.limits.*limit = std::min(device.limits.*limit, target.limits.*limit);
  }
  device.limits.binding_alignment =
      std::max(device.limits.binding_alignment, target.limits.binding_alignment);
  device.core.thread_registers =
      std::min(device.core.thread_registers, target.core.thread_registers);
  for (const auto& [name, feature] : kFeatureNames) {
    device.features.*feature = device.features.*feature && target.features.*feature;
  }
  device.tuning.emulate_matrix_registers = target.tuning.emulate_matrix_registers;
  device.features.matrix_registers =
      device.features.cooperative_matrix &&
      (device.features.matrix_registers || target.tuning.emulate_matrix_registers);
  device.features.bfloat16_matrices =
      device.features.cooperative_matrix && target.features.bfloat16_matrices &&
      (device.features.bfloat16_matrices || target.tuning.emulate_matrix_registers);
  device.tuning.fast_shared_memory &= target.tuning.fast_shared_memory;
  device.tuning.prefers_addresses |= target.tuning.prefers_addresses;
  device.tuning.flops_per_submission =
      std::min(device.tuning.flops_per_submission, target.tuning.flops_per_submission);
  device.vulkan_version = std::min(device.vulkan_version, target.vulkan_version);
  if (target.name == device.name) device.costs = target.costs;
  device.notes.push_back("kept within the target " + target.name);
  return device;
}

std::vector<std::string> built_in_target_names() {
  std::vector<std::string> names;
  for (const DeviceProfile& target : built_in_targets()) names.push_back(target.name);
  return names;
}

DeviceProfile load_target(const std::string& name_or_path) {
  for (const DeviceProfile& target : built_in_targets()) {
    if (target.name == name_or_path) return target;
  }
  std::ifstream file(utf8_path(name_or_path));
  if (!file) {
    throw Error(fmt::format("the target {} is neither a file nor one of {}", name_or_path,
                            fmt::join(built_in_target_names(), ", ")));
  }
  try {
    return parse_profile({std::istreambuf_iterator<char>(file), {}});
  } catch (const std::exception& error) {
    throw Error(fmt::format("{} is not a device profile: {}. `pumice devices --json` writes one",
                            name_or_path, error.what()));
  }
}

std::string devices_json(const std::vector<DeviceProfile>& devices) {
  nlohmann::json list = devices;
  for (size_t index = 0; index < list.size(); ++index) list[index]["index"] = index;
  return nlohmann::json{{"format_version", kFormatVersion}, {"devices", list}}.dump(2);
}

}  // namespace pumice
