#include "backends/vulkan/run_once.h"

#include <cstring>
#include <span>

#include "backends/vulkan/descriptors.h"

namespace pumice::vulkan {

Words run_once(const Adapter& adapter, const Shader& shader, size_t workgroups, Words words) {
  const size_t bytes = std::span(words).size_bytes();
  const std::shared_ptr<Device> device = Device::open(adapter);
  const Pipeline pipeline(*device, shader);
  const Memory memory(*device, static_cast<int64_t>(bytes), Memory::Place::Host);
  std::memcpy(memory.data(), words.data(), bytes);
  memory.flush();
  const Owned<VkDescriptorPool> pool = make_descriptor_pool(*device, 1, 1);
  VkDescriptorSet set = describe(*device, *pool, pipeline, {{*memory, 0, VK_WHOLE_SIZE}});

  const Api& vk = device->vk();
  Commands commands(*device);
  VkCommandBuffer buffer = commands.begin();
  vk.CmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
  vk.CmdBindDescriptorSets(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1, &set, 0,
                           nullptr);
  const uint32_t first_group = 0;
  vk.CmdPushConstants(buffer, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(first_group),
                      &first_group);
  vk.CmdDispatch(buffer, static_cast<uint32_t>(workgroups), 1, 1);
  commands.barrier(kCompute, kHost);
  commands.end();
  commands.execute(0);
  memory.invalidate();
  std::memcpy(words.data(), memory.data(), bytes);
  return words;
}

}  // namespace pumice::vulkan
