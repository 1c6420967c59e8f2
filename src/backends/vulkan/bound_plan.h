#pragma once

#include <map>

#include "backends/vulkan/arenas.h"
#include "backends/vulkan/pipeline.h"

namespace pumice::vulkan {

/// By kernel. Null for those that do not run.
using Pipelines = std::vector<std::shared_ptr<const Pipeline>>;

/// Where each buffer that crosses by a copy lies in the staging memory.
struct Staging {
  Staging(const CommandList& plan, const Limits& limits);
  std::map<BufferId, std::pair<size_t, int64_t>> places;  // allocation and offset
  std::vector<int64_t> allocations;                       // their sizes
};

/// The pipelines and descriptors of a command list. They serve all the sizes that its memory holds.
struct BoundPlan {
  /// `arenas` must have room for `plan`.
  BoundPlan(const Arenas& arenas, const CommandList& plan, Staging staging, Pipelines pipelines);

  Staging staging;
  Pipelines pipelines;
  Owned<VkDescriptorPool> pool;
  std::vector<VkDescriptorSet> descriptors;  // by kernel
};

}  // namespace pumice::vulkan
