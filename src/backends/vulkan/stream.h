#pragma once

#include "backends/vulkan/device.h"

namespace pumice::vulkan {

/// Submissions that run in order, on the least busy of a device's queues. So those of several
/// threads overlap. It ends only once all that it submitted has.
class Stream {
 public:
  explicit Stream(Device& device);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// `fence` may be null.
  void submit(std::span<const VkCommandBuffer> commands, VkFence fence);
  void wait(VkFence fence);

 private:
  VkResult with_queue(const auto& call);
  VkResult await(VkFence fence) const;

  Device& device_;
  const Api& vk_;
  Device::Queue* queue_ = nullptr;
  bool is_in_flight_ = false;
  VkFence last_fence_ = VK_NULL_HANDLE;
};

}  // namespace pumice::vulkan
