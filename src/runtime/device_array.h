#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <variant>

#include "backends/vulkan/transfers.h"
#include "ir/array.h"

namespace pumice {

/// Memory for one model's results. Allocating takes longer than a call, so it is used again.
class ResultPool : public std::enable_shared_from_this<ResultPool> {
 public:
  ResultPool(std::shared_ptr<vulkan::Device> device, size_t most_spare)
      : device_(std::move(device)), most_spare_(most_spare), commands_(*device_) {}

  /// It comes back when the last pointer to it is dropped.
  vulkan::SharedMemory take(int64_t bytes);
  void download(const vulkan::Span& span, std::byte* out);

  struct Write {
    std::variant<vulkan::Span, Array> from;
    vulkan::Span to;
  };
  /// In one submission, so that all are made or, unless the device is lost, none.
  void write(const std::vector<Write>& writes);

  const std::shared_ptr<vulkan::Device>& device() const { return device_; }

 private:
  const vulkan::Memory& staging_for(int64_t bytes);

  std::shared_ptr<vulkan::Device> device_;
  size_t most_spare_;
  std::mutex mutex_;
  std::list<std::unique_ptr<vulkan::Memory>> spare_;  // latest first
  std::optional<vulkan::Memory> staging_;
  vulkan::Commands commands_;
};

/// An input or result of a call that may keep them on the GPU. It lies there, row-major, or on the
/// host. Its elements change only if a call writes to it, or if they are the caller's.
class DeviceArray {
 public:
  explicit DeviceArray(Array on_host) : array_(std::move(on_host)) {}
  /// Uninitialised.
  DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool);
  /// In a buffer of the caller's, on the pool's device. It keeps `owner` alive.
  DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool, VkBuffer buffer,
              int64_t offset, std::shared_ptr<void> owner);
  /// `count` rows of the first axis of `whole`, in the same memory.
  DeviceArray(const DeviceArray& whole, int64_t first, int64_t count);

  /// Its dtype and shape. It has elements only if it lies on the host.
  const Array& outline() const { return array_; }
  /// Null for the host.
  const vulkan::Device* device() const { return pool_ ? pool_->device().get() : nullptr; }
  /// Where it lies on that device.
  vulkan::Span span() const {
    return {memory_.get(), offset_, static_cast<int64_t>(array_.nbytes())};
  }
  /// Its elements on the host. Those of a result are downloaded once, and kept.
  Array on_host() const;
  Tensor copy_to_host() const;
  /// Row-major.
  void read_into(std::byte* out) const;
  /// After a write on the device.
  void forget_download() const noexcept;

 private:
  Array array_;
  std::shared_ptr<ResultPool> pool_;
  vulkan::SharedMemory memory_;
  int64_t offset_ = 0;
  bool is_aliased_ = false;  // so that it may change unseen
  mutable std::mutex mutex_;
  mutable std::optional<Array> downloaded_;
};

using DeviceArrays = std::vector<std::shared_ptr<const DeviceArray>>;

}  // namespace pumice
