#include "device/identify.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "device/architectures.h"

namespace pumice {
namespace {

constexpr uint32_t kNvidia = 0x10de;
constexpr uint32_t kAmd = 0x1002;
constexpr uint32_t kIntel = 0x8086;
constexpr uint32_t kQualcomm = 0x5143;
constexpr uint32_t kArm = 0x13b5;
constexpr uint32_t kImagination = 0x1010;
constexpr uint32_t kApple = 0x106b;
constexpr uint32_t kBroadcom = 0x14e4;
constexpr uint32_t kGoogle = 0x1ae0;
constexpr uint32_t kMesa = 0x10005;

// VkDriverId values.
constexpr uint32_t kAmdProprietary = 1;
constexpr uint32_t kAmdOpenSource = 2;
constexpr uint32_t kNvidiaProprietary = 4;
constexpr uint32_t kIntelWindows = 5;
constexpr uint32_t kLlvmpipe = 13;
constexpr uint32_t kMoltenVk = 14;
constexpr uint32_t kTurnip = 18;
constexpr uint32_t kPanVk = 20;
constexpr uint32_t kHoneykrisp = 26;  // Asahi's

std::string nvidia_architecture(const DriverReport& report, const DeviceProfile& profile) {
  // PCI device ids are allotted in one block for each generation.
  const uint32_t block = report.device_id >> 8;
  if (block == 0x23) return "hopper";
  if (block >= 0x29) return "blackwell";
  if (block >= 0x26) return "ada";
  if (report.waves_per_core == 32) return "turing";
  return block >= 0x20 || !profile.matrix_shapes.empty() ? "ampere" : "pre-turing";
}

std::string amd_architecture(const DriverReport& report, const DeviceProfile& profile) {
  if (profile.min_subgroup_size == 64) return "gcn";
  if (report.waves_per_core == 20) return "rdna1";
  // Drivers from before the extension know it only by its block of PCI ids.
  if (report.has_float8 || report.device_id >> 8 == 0x75) return "rdna4";
  return report.fast_mixed_int8_dot ? "rdna3" : "rdna2";
}

std::string intel_architecture(const DriverReport& report, const DeviceProfile& profile) {
  if (profile.min_subgroup_size == 16) return "xe2";
  return report.fast_int8_dot ? "xe" : "gen9";
}

std::pair<std::string, std::string> vendor_and_architecture(const DriverReport& report,
                                                            const DeviceProfile& profile) {
  if (report.driver_id == kHoneykrisp) return {"Apple", "apple"};  // It gives Mesa's id.
  switch (report.vendor_id) {
    case kNvidia: return {"NVIDIA", nvidia_architecture(report, profile)};
    case kAmd: return {"AMD", amd_architecture(report, profile)};
    case kIntel: return {"Intel", intel_architecture(report, profile)};
    case kQualcomm: return {"Qualcomm", "adreno"};
    case kArm: return {"Arm", "mali"};
    case kImagination: return {"Imagination", "powervr"};
    case kApple: return {"Apple", "apple"};
    case kBroadcom: return {"Broadcom", "videocore"};
    case kGoogle: return {"Google", "swiftshader"};
    case kMesa: return {"Mesa", profile.type == "software" ? "llvmpipe" : "unknown"};
    default: return {"unknown", "unknown"};
  }
}

std::string version_text(const DriverReport& report) {
  const uint32_t v = report.driver_version;
  if (report.driver_id == kNvidiaProprietary) {
    return fmt::format("{}.{}.{:02}", v >> 22, v >> 14 & 0xff, v >> 6 & 0xff);
  }
  if (report.driver_id == kIntelWindows) return fmt::format("{}.{}", v >> 14, v & 0x3fff);
  return fmt::format("{}.{}.{}", v >> 22, v >> 12 & 0x3ff, v & 0xfff);
}

struct Quirk {
  const char* name;
  bool (*applies)(const DriverReport&, const DeviceProfile&);
  /// The first driver version without the fault. None of these has a known one yet.
  uint32_t fixed_in = UINT32_MAX;
  bool Features::* turns_off;
  const char* report;
};

constexpr auto kQuirks = std::to_array<Quirk>({
    {.name = "emulated_matrices",
     .applies =
         [](const DriverReport& report, const DeviceProfile& profile) {
           return (report.driver_id == kAmdProprietary || report.driver_id == kAmdOpenSource) &&
                  profile.architecture != "rdna3" && profile.architecture != "rdna4";
         },
     .turns_off = &Features::cooperative_matrix,
     .report = "this driver advertises matrix units that the GPU lacks (ggml-vulkan's allow-list)"},
    {.name = "slow_matrices",
     .applies = [](const DriverReport&,
                   const DeviceProfile& profile) { return profile.architecture == "xe"; },
     .turns_off = &Features::cooperative_matrix,
     .report =
         "they are slower than plain code on the first Arc generation (ggml-vulkan's allow-list)"},
    {.name = "broken_shuffles",
     .applies =
         [](const DriverReport& report, const DeviceProfile&) {
           return report.vendor_id == kQualcomm && report.driver_id != kTurnip;
         },
     .turns_off = &Features::subgroups,
     .report = "some of Qualcomm's drivers miscompute subgroup shuffles (ncnn#6778)"},
    {.name = "wrong_subgroup_size",
     .applies =
         [](const DriverReport& report, const DeviceProfile&) {
           return report.driver_id == kMoltenVk && report.vendor_id != kApple;
         },
     .turns_off = &Features::subgroups,
     .report = "MoltenVK reports a size that it does not run (MoltenVK#2750)"},
});

void apply_quirks(const DriverReport& report, DeviceProfile& profile) {
  for (const Quirk& quirk : kQuirks) {
    if (report.driver_version >= quirk.fixed_in || !quirk.applies(report, profile) ||
        !std::exchange(profile.features.*quirk.turns_off, false))
      continue;
    const auto tier = std::ranges::find(kFeatureNames, quirk.turns_off,
                                        &decltype(kFeatureNames)::value_type::second);
    profile.notes.push_back(
        fmt::format("{} is off for the quirk {}: {}", tier->first, quirk.name, quirk.report));
  }
  if (!profile.features.subgroups && std::exchange(profile.features.cooperative_matrix, false)) {
    profile.notes.emplace_back("cooperative_matrix is off: it needs the subgroups tier");
  }
}

}  // namespace

void identify(const DriverReport& report, DeviceProfile& profile) {
  // A fifth of a second's work for one slow core of each kind of device.
  constexpr double kDiscreteFlopsPerCore = 2e10;
  constexpr double kOtherFlopsPerCore = 2.5e9;
  std::tie(profile.vendor, profile.architecture) = vendor_and_architecture(report, profile);
  profile.driver_version = version_text(report);
  const bool discrete = profile.type == "discrete";
  profile.cores = report.cores > 0 ? report.cores : (discrete ? 32 : 8);
  const Architecture& architecture = find_architecture(profile.architecture);
  profile.core = architecture.core;
  profile.costs = costs_of(architecture);
  profile.subgroup_size =
      std::clamp(architecture.subgroup_size, profile.min_subgroup_size, profile.max_subgroup_size);
  profile.tuning.fast_shared_memory = report.vendor_id != kArm;
  profile.tuning.slow_compiler = profile.type == "software";
  // It keeps descriptors and push constants apart, and a kernel waits 0.4 µs for each in turn.
  profile.tuning.prefers_addresses = report.driver_id == kNvidiaProprietary;
  profile.tuning.flops_per_submission =
      profile.cores * (discrete ? kDiscreteFlopsPerCore : kOtherFlopsPerCore);
  // Watchdogs allow 2 s, but Panfrost's allows 0.5.
  if (report.driver_id == kPanVk) profile.tuning.flops_per_submission /= 4;
  std::ranges::stable_sort(profile.matrix_shapes, std::greater(),
                           [](const MatrixShape& shape) { return shape.m * shape.n * shape.k; });
  apply_quirks(report, profile);
  profile.features.matrix_registers =
      profile.features.cooperative_matrix && report.driver_id == kNvidiaProprietary &&
      std::ranges::count(profile.matrix_shapes, MatrixShape{16, 8, 16}) != 0;
  // RADV, NVK and Turnip truncate. Drivers that have not been tried are taken to do so too.
  profile.features.half_rounding =
      report.driver_id == kNvidiaProprietary || report.driver_id == kLlvmpipe;
}

}  // namespace pumice
