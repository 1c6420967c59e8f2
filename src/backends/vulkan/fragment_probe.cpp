#include "backends/vulkan/fragment_probe.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <map>
#include <span>

#include "backends/vulkan/descriptors.h"
#include "base/fail.h"
#include "embedded_glsl.h"

namespace pumice::vulkan {
namespace {

using Words = std::vector<uint32_t>;

// What `shader` leaves in its one buffer, which holds `words` at first.
Words run_once(const Adapter& adapter, const Shader& shader, size_t workgroups, Words words) {
  const size_t bytes = std::span(words).size_bytes();
  const std::shared_ptr<Device> device = Device::open(adapter);
  const Pipeline pipeline(*device, shader);
  const Memory memory(*device, static_cast<int64_t>(bytes), Memory::Place::Host);
  std::memcpy(memory.data(), words.data(), bytes);
  memory.flush();
  const Owned<VkDescriptorPool> pool = make_descriptor_pool(*device, 1, 1);
  VkDescriptorSet set = describe(*device, *pool, pipeline, {{*memory, 0, VK_WHOLE_SIZE}});

  Commands commands(*device);
  VkCommandBuffer buffer = commands.begin();
  vk().CmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
  vk().CmdBindDescriptorSets(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1, &set,
                             0, nullptr);
  const uint32_t first_group = 0;
  vk().CmdPushConstants(buffer, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                        sizeof(first_group), &first_group);
  vk().CmdDispatch(buffer, static_cast<uint32_t>(workgroups), 1, 1);
  commands.barrier(kCompute, kHost);
  commands.end();
  commands.execute(0);
  memory.invalidate();
  std::memcpy(words.data(), memory.data(), bytes);
  return words;
}

bool has_expected_layout(const Adapter& adapter) {
  constexpr size_t kThreads = 32;
  return run_once(adapter, fragment_probe_shader(), 1, Words(kThreads)) == Words(kThreads, 1);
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
  const Shader shader{.source = embedded::halves_probe, .bindings = 1, .push_constant_bytes = 4};
  return run_once(adapter, shader, floats.size(), floats) == halves;
}

struct SelfTest {
  bool Features::* feature;
  bool (*passes)(const Adapter&);
  const char* name;
  const char* failure;
};

constexpr auto kSelfTests = std::to_array<SelfTest>({
    {&Features::matrix_registers, has_expected_layout, "matrix_registers",
     "this driver lays fragments out otherwise"},
    {&Features::half_rounding, rounds_halves_to_nearest, "half_rounding",
     "this driver rounds halves otherwise"},
});

}  // namespace

DeviceProfile proven_profile(const Adapter& adapter,
                             const std::function<void(const std::string&)>& warn) {
  static std::map<std::pair<const Adapter*, const SelfTest*>, bool> verdicts;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  DeviceProfile profile = adapter.profile;
  for (const SelfTest& test : kSelfTests) {
    if (!(profile.features.*test.feature)) continue;
    const std::pair key{&adapter, &test};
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

}  // namespace pumice::vulkan
