#include "backends/vulkan/bound_plan.h"

#include "backends/vulkan/descriptors.h"

namespace pumice::vulkan {

Staging::Staging(const CommandList& plan, const Limits& limits) {
  for (const CommandStage& stage : plan.stages) {
    for (const auto* transfers : {&stage.uploads, &stage.downloads}) {
      for (const Transfer& transfer : *transfers) {
        if (transfer.is_in_place) continue;
        const int64_t bytes = plan.buffers[transfer.buffer].bytes;
        if (allocations.empty() || allocations.back() + bytes > limits.allocation_bytes)
          allocations.push_back(0);
        places[transfer.buffer] = {allocations.size() - 1, allocations.back()};
        allocations.back() += bytes;
      }
    }
  }
}

BoundPlan::BoundPlan(const Arenas& arenas, const CommandList& plan, Staging staging,
                     Pipelines pipelines)
    : staging(std::move(staging)),
      pipelines(std::move(pipelines)),
      descriptors(this->pipelines.size()) {
  uint32_t bindings = 1;
  for (const CommandStage& stage : plan.stages) {
    for (const Dispatch& dispatch : stage.dispatches) bindings += dispatch.bindings.size();
  }
  pool = make_descriptor_pool(arenas.device(), static_cast<uint32_t>(descriptors.size()) + 1,
                              bindings);
  for (const CommandStage& stage : plan.stages) {
    for (const Dispatch& dispatch : stage.dispatches) {
      if (dispatch.reach.is_unbound) continue;
      std::vector<VkDescriptorBufferInfo> windows;
      for (const Range& range : dispatch.bindings) {
        windows.push_back(
            {*arenas.memory_of(range), VkDeviceSize(range.offset), VkDeviceSize(range.bytes)});
      }
      descriptors[dispatch.kernel] =
          describe(arenas.device(), *pool, *this->pipelines[dispatch.kernel], windows);
    }
  }
}

}  // namespace pumice::vulkan
