#pragma once

#include <vector>

#include "backends/vulkan/pipeline.h"

namespace pumice::vulkan {

Owned<VkDescriptorPool> make_descriptor_pool(const Device& device, uint32_t sets,
                                             uint32_t bindings);

/// A set that gives the pipeline's bindings these windows. It lasts as long as the pool.
VkDescriptorSet describe(const Device& device, VkDescriptorPool pool, const Pipeline& pipeline,
                         const std::vector<VkDescriptorBufferInfo>& windows);

}  // namespace pumice::vulkan
