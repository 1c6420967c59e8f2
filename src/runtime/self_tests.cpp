#include "runtime/self_tests.h"

#include <bit>
#include <limits>
#include <map>
#include <mutex>

#include "backends/vulkan/run_once.h"
#include "base/fail.h"
#include "kernels/probes/probes.h"

namespace pumice {
namespace {

using vulkan::Adapter;
using vulkan::Words;

template <DType Operands>
bool has_expected_layout(const Adapter& adapter) {
  constexpr size_t kThreads = 32;
  return run_once(adapter, fragment_probe_shader(Operands), 1, Words(kThreads)) ==
         Words(kThreads, 1);
}

bool rounds_halves_to_nearest(const Adapter& adapter) {
  // Ties each way, a value just past one, and both ends of the range.
  constexpr auto kCases = std::to_array<std::pair<float, uint32_t>>({
      {0x1.002p0F, 0x3c00},
      {0x1.006p0F, 0x3c02},
      {-0x1.002002p0F, 0xbc01},
      {0x1.8p-24F, 0x0002},
      {65519.0F, 0x7bff},
      {65520.0F, 0x7c00},
      {-1e30F, 0xfc00},
      {std::numeric_limits<float>::infinity(), 0x7c00},
  });
  Words floats;
  Words halves;
  for (const auto& [value, half] : kCases) {
    floats.push_back(std::bit_cast<uint32_t>(value));
    halves.push_back(half << 16 | half);
  }
  return run_once(adapter, halves_probe_shader(), floats.size(), floats) == halves;
}

struct SelfTest {
  bool Features::* feature;
  bool (*passes)(const Adapter&);
  const char* name;
  const char* failure;
  /// The tier without which there is nothing to test.
  bool Features::* relied_on_by = feature;
};

constexpr auto kSelfTests = std::to_array<SelfTest>({
    {&Features::matrix_registers, has_expected_layout<DType::Float16>, "matrix_registers",
     "this driver lays fragments out otherwise"},
    {&Features::bfloat16_matrices, has_expected_layout<DType::BFloat16>, "bfloat16_matrices",
     "this driver lays their fragments out otherwise", &Features::matrix_registers},
    {&Features::half_rounding, rounds_halves_to_nearest, "half_rounding",
     "this driver rounds halves otherwise"},
});

}  // namespace

DeviceProfile proven_profile(const Adapter& adapter,
                             const std::function<void(const std::string&)>& warn) {
  static std::map<std::pair<std::string, const SelfTest*>, bool> verdicts;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  DeviceProfile profile = adapter.profile;
  for (const SelfTest& test : kSelfTests) {
    if (!(profile.features.*test.feature && profile.features.*test.relied_on_by)) continue;
    const std::pair key{profile.uuid + profile.driver + profile.name, &test};
    try {
      if (!verdicts.contains(key)) verdicts.emplace(key, test.passes(adapter));
      if (verdicts.at(key)) continue;
      profile.notes.push_back(fmt::format("{} is off: {}", test.name, test.failure));
    } catch (const Error& error) {
      profile.notes.push_back(fmt::format(
          "{} is off, because of a fault in Pumice or the driver: {}", test.name, error.what()));
      warn(profile.notes.back());
    }
    profile.features.*test.feature = false;
  }
  return profile;
}

}  // namespace pumice
