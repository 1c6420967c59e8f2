// The loader, opened at run time so that a machine without one can still use the CPU.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <string>
#include <utility>
#include <vector>

namespace pumice::vulkan {

// clang-format off
#define PUMICE_VULKAN_FUNCTIONS(X)                                                                 \
  X(AllocateCommandBuffers) X(AllocateDescriptorSets) X(AllocateMemory) X(BeginCommandBuffer)      \
  X(BindBufferMemory) X(CmdBindDescriptorSets) X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdDispatch)  \
  X(CmdFillBuffer) X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdResetQueryPool)                  \
  X(CmdWriteTimestamp) X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines)              \
  X(CreateDescriptorPool) X(CreateDescriptorSetLayout) X(CreateDevice) X(CreateFence)              \
  X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateShaderModule)          \
  X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDescriptorPool) X(DestroyDescriptorSetLayout)    \
  X(DestroyDevice) X(DestroyFence) X(DestroyPipeline) X(DestroyPipelineCache)                      \
  X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroyShaderModule) X(QueueWaitIdle)             \
  X(EndCommandBuffer) X(ResetCommandPool)                                                          \
  X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FlushMappedMemoryRanges)     \
  X(FreeMemory) X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetFenceStatus)                 \
  X(GetPhysicalDeviceExternalBufferProperties)                                                     \
  X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties) X(GetPhysicalDeviceProperties)\
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties)                        \
  X(GetPipelineCacheData) X(GetQueryPoolResults) X(InvalidateMappedMemoryRanges) X(MapMemory)      \
  X(QueueSubmit) X(ResetFences) X(UpdateDescriptorSets) X(WaitForFences)
// clang-format on

struct Api {
  VkInstance instance = VK_NULL_HANDLE;
  PFN_vkGetInstanceProcAddr GetInstanceProcAddr = nullptr;
#define PUMICE_DECLARE(name) PFN_vk##name name = nullptr;
  PUMICE_VULKAN_FUNCTIONS(PUMICE_DECLARE)
#undef PUMICE_DECLARE
};

/// Starts an instance with the first library that can. Throws DeviceError if none does.
Api load_api(const std::vector<std::string>& libraries);
/// The functions of an instance that is someone else's.
Api borrow_api(PFN_vkGetInstanceProcAddr find, VkInstance instance);
/// Pumice's own instance. Throws DeviceError as `load_api` does, and if `was_forked`.
Api& vk();
/// Whether this process is a fork of one that had started Vulkan. A driver's threads do not
/// survive that and its objects are still the parent's, so none may be used or even destroyed.
bool was_forked();
/// Throws DeviceError if `was_forked`.
void require_no_fork();

/// Throws DeviceError unless `result` is a success.
void check(VkResult result, const char* action);

/// The result of a call that is made twice: for the count, then for the items.
template <typename Item, typename Call>
std::vector<Item> list_of(const Call& call, const Item& blank = {}) {
  uint32_t count = 0;
  call(&count, nullptr);
  std::vector<Item> items(count, blank);
  call(&count, items.data());
  items.resize(count);
  return items;
}

/// Links `next` into the pNext chain that starts at `head`.
template <typename Head, typename Next>
void chain(Head& head, Next& next) {
  next.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &next;
}

/// Owns an object of a device.
template <typename Handle>
class Owned {
 public:
  using Destroy = void (*)(VkDevice, Handle, const VkAllocationCallbacks*);

  Owned() = default;
  template <typename Create, typename Info>
  Owned(VkDevice device, Create create, Destroy destroy, const Info& info, const char* action)
      : device_(device), destroy_(destroy) {
    check(create(device, &info, nullptr, &handle_), action);
  }
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(destroy_, other.destroy_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() {
    if (handle_ != VK_NULL_HANDLE && !was_forked()) destroy_(device_, handle_, nullptr);
  }

  const Handle& operator*() const { return handle_; }

 private:
  VkDevice device_ = VK_NULL_HANDLE;
  Destroy destroy_ = nullptr;
  Handle handle_ = VK_NULL_HANDLE;
};

}  // namespace pumice::vulkan
