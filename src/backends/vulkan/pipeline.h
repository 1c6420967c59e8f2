#pragma once

#include "backends/vulkan/device.h"
#include "device/shader.h"
#include "device/statistics.h"

namespace pumice::vulkan {

struct Pipeline {
  /// Throws if the shader does not compile, or the driver refuses it.
  Pipeline(const Device& device, const Shader& shader);

  Owned<VkDescriptorSetLayout> set_layout;
  Owned<VkPipelineLayout> layout;
  Owned<VkPipeline> handle;
  PipelineStatistics statistics;
  bool was_cached = false;
};

}  // namespace pumice::vulkan
