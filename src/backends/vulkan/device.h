#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "backends/vulkan/adapter.h"

namespace pumice::vulkan {

/// A logical device and its one queue, shared by all models on an adapter.
class Device {
 public:
  /// The same device each time, until it is lost.
  static std::shared_ptr<Device> open(const Adapter& adapter);

  explicit Device(const Adapter& adapter);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Adapter& adapter() const { return adapter_; }
  VkDevice operator*() const { return handle_; }
  bool is_lost() const { return lost_; }

  /// Submits `commands` and waits for them.
  void execute(std::span<const VkCommandBuffer> commands, VkFence fence);

 private:
  VkResult wait(VkFence fence) const;

  const Adapter& adapter_;
  VkDevice handle_ = VK_NULL_HANDLE;
  VkQueue queue_ = VK_NULL_HANDLE;
  std::mutex queue_mutex_;
  std::atomic<bool> lost_ = false;
};

/// A buffer with an allocation of its own.
class Memory {
 public:
  enum class Place : uint8_t { Device, Host };
  Memory(const Device& device, int64_t bytes, Place place);

  VkBuffer operator*() const { return *buffer_; }
  int64_t bytes() const { return bytes_; }
  /// For memory on the host. Flush after writing, and invalidate before reading.
  std::byte* data() const { return data_; }
  void flush() const;
  void invalidate() const;

 private:
  VkDevice device_;
  int64_t bytes_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  std::byte* data_ = nullptr;
  bool coherent_ = true;
};

using SharedMemory = std::shared_ptr<const Memory>;

/// A `T` that keeps its device open.
template <typename T, typename... Arguments>
std::shared_ptr<const T> make_shared_on(const std::shared_ptr<Device>& device,
                                        const Arguments&... arguments) {
  struct Holder {
    std::shared_ptr<Device> device;
    T object;
  };
  const std::shared_ptr<Holder> holder(new Holder{device, T(*device, arguments...)});
  return {holder, &holder->object};
}

/// Command buffers that are recorded in turn and freed together.
class Commands {
 public:
  explicit Commands(Device& device);

  /// Ends the buffer in hand, if any, and begins another.
  VkCommandBuffer begin();
  void end();
  /// Empties them all, to be recorded anew.
  void reset();
  VkCommandBuffer operator[](int index) const { return buffers_[index]; }
  VkCommandBuffer current() const { return buffers_[size_ - 1]; }
  int size() const { return size_; }
  void execute(int index) { execute({&buffers_[index], 1}); }
  /// In one submission.
  void execute(std::span<const VkCommandBuffer> buffers) { device_.execute(buffers, *fence_); }

  /// Makes all that the stages `from` wrote visible to the stages `to`.
  void barrier(VkPipelineStageFlags from, VkPipelineStageFlags to) const;
  void copy(const Memory& from, int64_t from_offset, const Memory& to, int64_t to_offset,
            int64_t bytes) const;

 private:
  Device& device_;
  Owned<VkCommandPool> pool_;
  Owned<VkFence> fence_;
  std::vector<VkCommandBuffer> buffers_;
  int size_ = 0;
  bool recording_ = false;
};

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kTransfer = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkPipelineStageFlags kHost = VK_PIPELINE_STAGE_HOST_BIT;

}  // namespace pumice::vulkan
