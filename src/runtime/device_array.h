#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "backends/vulkan/device.h"
#include "ir/array.h"

namespace pumice {

/// Memory for one model's results. Allocating takes longer than a call, so it is used again.
class ResultPool : public std::enable_shared_from_this<ResultPool> {
 public:
  ResultPool(std::shared_ptr<vulkan::Device> device, size_t most_spare)
      : device_(std::move(device)), most_spare_(most_spare), commands_(*device_) {}

  /// It comes back when the last pointer to it is dropped.
  std::shared_ptr<const vulkan::Memory> take(int64_t bytes);
  void download(const vulkan::Memory& memory, const Array& out);
  const vulkan::Device* device() const { return device_.get(); }

 private:
  std::shared_ptr<vulkan::Device> device_;
  size_t most_spare_;
  std::mutex mutex_;
  std::list<std::unique_ptr<vulkan::Memory>> spare_;  // latest first
  std::optional<vulkan::Memory> staging_;
  vulkan::Commands commands_;
};

/// An input or result of a call that keeps them on the GPU. It lies there or on the host.
class DeviceArray {
 public:
  DeviceArray(Array on_host, bool is_result) : array_(std::move(on_host)), is_result_(is_result) {}
  /// Row-major and uninitialised.
  DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool);

  /// Its dtype and shape. It has elements only if it lies on the host.
  const Array& outline() const { return array_; }
  /// Whether a call made it. Then nothing may write to it, wherever it lies.
  bool is_result() const { return is_result_; }
  /// Null unless it lies on `device`.
  const vulkan::Memory* memory_on(const vulkan::Device* device) const;
  /// Its elements on the host. They are downloaded once, and kept.
  const Array& on_host() const;
  Tensor copy_to_host() const;

 private:
  Array array_;
  bool is_result_ = true;
  std::shared_ptr<ResultPool> pool_;
  std::shared_ptr<const vulkan::Memory> memory_;
  mutable std::mutex mutex_;
  mutable std::optional<Array> downloaded_;
};

using DeviceArrays = std::vector<std::shared_ptr<const DeviceArray>>;

}  // namespace pumice
