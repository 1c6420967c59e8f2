#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "backends/vulkan/adapter.h"

namespace pumice::vulkan {

/// A logical device and its queues, shared by all models on an adapter.
class Device : public std::enable_shared_from_this<Device> {
 public:
  /// The same device each time, until it is lost. One that is borrowed is never opened again.
  static std::shared_ptr<Device> open(const Adapter& adapter);

  /// What a caller lends. It must outlast the Device.
  struct Loan {
    VkDevice device;
    VkQueue queue;
    /// Is told to take the caller's lock on the queue, and then to release it. It may be empty.
    std::function<void(bool is_taking)> lock_queue;
  };
  explicit Device(const Adapter& adapter);
  Device(Adapter adapter, Loan loan);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Adapter& adapter() const { return adapter_; }
  const Api& vk() const { return adapter_.vk(); }
  VkDevice operator*() const { return handle_; }
  bool is_borrowed() const { return adapter_.borrowed != nullptr; }
  bool is_lost() const { return lost_; }
  /// A function that only some devices have. The feature that brings it must be enabled.
  template <typename Function>
  Function optional_function(const char* name) const {
    return reinterpret_cast<Function>(vk().GetInstanceProcAddr(vk().instance, name));
  }

 private:
  friend class Stream;

  struct Queue {
    VkQueue handle = VK_NULL_HANDLE;
    std::mutex mutex;
    std::atomic<int> streams = 0;
  };

  Adapter adapter_;
  VkDevice handle_ = VK_NULL_HANDLE;
  std::deque<Queue> queues_;
  std::function<void(bool)> lock_queue_;
  std::atomic<bool> lost_ = false;
};

/// A buffer with an allocation of its own, or a caller's buffer.
class Memory {
 public:
  /// Mapped memory is the device's, and needs that tier. The host writes it, and reads it slowly.
  enum class Place : uint8_t { Device, Host, Mapped };
  Memory(const Device& device, int64_t bytes, Place place);
  /// The host's ordinary memory, which must outlast it, for copies to write. It needs the
  /// imported_memory tier, and throws DeviceError if the driver refuses.
  Memory(const Device& device, std::span<std::byte> imported);
  /// Only copies may use it, and only within its first `bytes`.
  Memory(const Device& device, VkBuffer borrowed, int64_t bytes)
      : device_(device), bytes_(bytes), handle_(borrowed) {}

  VkBuffer operator*() const { return handle_; }
  int64_t bytes() const { return bytes_; }
  /// No other has had it, whereas handles are used again.
  uint64_t serial() const { return serial_; }
  /// Needs the device_addresses tier.
  VkDeviceAddress address() const { return address_; }
  /// For memory that the host reaches. Flush after writing, and invalidate before reading.
  std::byte* data() const { return data_; }
  void flush() const;
  void invalidate() const;

 private:
  static uint64_t next_serial();
  /// Gives the flags of the type that it chose.
  VkMemoryPropertyFlags allocate(const VkBufferCreateInfo& buffer, const void* extension,
                                 uint32_t allowed_types, Place place);

  const Device& device_;
  int64_t bytes_;
  uint64_t serial_ = next_serial();
  VkDeviceAddress address_ = 0;
  VkBuffer handle_ = VK_NULL_HANDLE;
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
  /// Submits one, and waits for it.
  void execute(int index);
  /// There are as many as are asked for.
  VkFence fence(size_t index);

  /// Makes all that the stages `from` wrote visible to the stages `to`.
  void barrier(VkPipelineStageFlags from, VkPipelineStageFlags to) const;
  void copy(const Memory& from, int64_t from_offset, const Memory& to, int64_t to_offset,
            int64_t bytes) const;

 private:
  const Api& vk() const { return device_.vk(); }

  Device& device_;
  Owned<VkCommandPool> pool_;
  std::vector<Owned<VkFence>> fences_;
  std::vector<VkCommandBuffer> buffers_;
  int size_ = 0;
  bool recording_ = false;
};

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kTransfer = VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkPipelineStageFlags kHost = VK_PIPELINE_STAGE_HOST_BIT;
constexpr VkPipelineStageFlags kAnyWork = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;

}  // namespace pumice::vulkan
