#include "backends/vulkan/stream.h"

#include <chrono>

#include "base/fail.h"
#include "base/progress.h"

namespace pumice::vulkan {

Stream::Stream(Device& device) : device_(device), vk_(device.vk()) {
  for (int busy = 0; !queue_; ++busy) {
    for (Device::Queue& queue : device.queues_) {
      if (int seen = queue.streams;
          seen <= busy && queue.streams.compare_exchange_strong(seen, seen + 1)) {
        queue_ = &queue;
        break;
      }
    }
  }
}

VkResult Stream::with_queue(const auto& call) {
  const std::scoped_lock lock(queue_->mutex);
  if (device_.lock_queue_) device_.lock_queue_(true);
  const VkResult result = call(queue_->handle);
  if (device_.lock_queue_) device_.lock_queue_(false);
  return result;
}

// After an error, the work must end before its memory is freed.
Stream::~Stream() {
  if (is_in_flight_ && with_queue(vk_.QueueWaitIdle) != VK_SUCCESS) device_.lost_ = true;
  --queue_->streams;
}

void Stream::submit(std::span<const VkCommandBuffer> commands, VkFence fence) {
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = static_cast<uint32_t>(commands.size()),
                          .pCommandBuffers = commands.data()};
  checkpoint();
  VkResult result = device_.lost_ ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
  if (result == VK_SUCCESS && fence) result = vk_.ResetFences(*device_, 1, &fence);
  if (result == VK_SUCCESS)
    result = with_queue([&](VkQueue queue) { return vk_.QueueSubmit(queue, 1, &info, fence); });
  if (result == VK_ERROR_DEVICE_LOST) device_.lost_ = true;
  check(result, "run on the device");
  is_in_flight_ = true;
  last_fence_ = fence;
}

VkResult Stream::await(VkFence fence) const {
  // Waking from a sleep adds 30 microseconds, which matters only to short work. A software
  // driver needs the processor itself.
  const auto spin = std::chrono::milliseconds(device_.adapter().profile.type == "software" ? 0 : 3);
  const auto deadline = std::chrono::steady_clock::now() + spin;
  while (std::chrono::steady_clock::now() < deadline) {
    if (const VkResult status = vk_.GetFenceStatus(*device_, fence); status != VK_NOT_READY)
      return status;
  }
  return vk_.WaitForFences(*device_, 1, &fence, VK_TRUE, UINT64_MAX);
}

void Stream::wait(VkFence fence) {
  const VkResult result = await(fence);
  if (result != VK_SUCCESS) device_.lost_ = true;  // Nobody knows how much of the work was done.
  check(result, "run on the device");
  if (fence == last_fence_) is_in_flight_ = false;
}

}  // namespace pumice::vulkan
