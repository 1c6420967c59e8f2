#include "backends/vulkan/descriptors.h"

namespace pumice::vulkan {

Owned<VkDescriptorPool> make_descriptor_pool(const Device& device, uint32_t sets,
                                             uint32_t bindings) {
  const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, bindings};
  return {*device, device.vk().CreateDescriptorPool, device.vk().DestroyDescriptorPool,
          VkDescriptorPoolCreateInfo{VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, nullptr, 0,
                                     sets, 1, &size},
          "create a descriptor pool"};
}

VkDescriptorSet describe(const Device& device, VkDescriptorPool pool, const Pipeline& pipeline,
                         const std::vector<VkDescriptorBufferInfo>& windows) {
  const VkDescriptorSetAllocateInfo info{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr,
                                         pool, 1, &*pipeline.set_layout};
  VkDescriptorSet set = VK_NULL_HANDLE;
  check(device.vk().AllocateDescriptorSets(*device, &info, &set), "allocate descriptors");
  for (uint32_t binding = 0; binding < windows.size(); ++binding) {
    const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                     .dstSet = set,
                                     .dstBinding = binding,
                                     .descriptorCount = 1,
                                     .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                     .pBufferInfo = &windows[binding]};
    device.vk().UpdateDescriptorSets(*device, 1, &write, 0, nullptr);
  }
  return set;
}

}  // namespace pumice::vulkan
