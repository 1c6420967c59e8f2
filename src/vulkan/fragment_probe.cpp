#include "vulkan/fragment_probe.h"

#include <algorithm>
#include <map>
#include <span>

#include "vulkan/descriptors.h"

namespace pumice::vulkan {
namespace {

bool has_expected_layout(const Adapter& adapter) {
  constexpr size_t kThreads = 32;
  const std::shared_ptr<Device> device = Device::open(adapter);
  const Pipeline pipeline(*device, fragment_probe_shader());
  const Memory verdicts(*device, kThreads * sizeof(uint32_t), Memory::Place::Host);
  const Owned<VkDescriptorPool> pool = make_descriptor_pool(*device, 1, 1);
  VkDescriptorSet set = describe(*device, *pool, pipeline, {{*verdicts, 0, VK_WHOLE_SIZE}});

  Commands commands(*device);
  VkCommandBuffer buffer = commands.begin();
  vk().CmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
  vk().CmdBindDescriptorSets(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1, &set,
                             0, nullptr);
  vk().CmdDispatch(buffer, 1, 1, 1);
  commands.barrier(kCompute, kHost);
  commands.end();
  commands.execute(0);
  verdicts.invalidate();
  const std::span words(reinterpret_cast<const uint32_t*>(verdicts.data()), kThreads);
  return std::ranges::count(words, 1U) == kThreads;
}

}  // namespace

DeviceProfile proven_profile(const Adapter& adapter) {
  static std::map<const Adapter*, bool> verdicts;
  static std::mutex mutex;
  DeviceProfile profile = adapter.profile;
  if (!profile.features.matrix_registers) return profile;
  const std::scoped_lock lock(mutex);
  try {
    if (!verdicts.contains(&adapter)) verdicts.emplace(&adapter, has_expected_layout(adapter));
    if (verdicts.at(&adapter)) return profile;
    profile.notes.emplace_back("matrix_registers is off: this driver lays fragments out otherwise");
  } catch (const Error& error) {
    profile.notes.push_back(std::string("matrix_registers is off: its test failed: ") +
                            error.what());
  }
  profile.features.matrix_registers = false;
  return profile;
}

}  // namespace pumice::vulkan
