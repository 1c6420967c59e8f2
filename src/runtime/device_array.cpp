#include "runtime/device_array.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/blocks.h"
#include "base/progress.h"
#include "ir/expr.h"

namespace pumice {

using vulkan::Memory;

std::shared_ptr<const Memory> ResultPool::take(int64_t bytes) {
  // Eight sizes for each doubling, so that results of changing shapes find memory that fits.
  const auto step = static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(bytes / 8, 256)));
  bytes = round_up(std::max<int64_t>(bytes, 1), step);
  using Memories = decltype(spare_);
  // It keeps the list's own node, so that giving it back allocates nothing and cannot fail.
  const std::shared_ptr<Memories> lent(new Memories, [pool = shared_from_this()](Memories* list) {
    if (vulkan::was_forked()) return;  // A thread that is gone may hold the lock.
    const std::unique_ptr<Memories> unused(list);
    const std::scoped_lock lock(pool->mutex_);
    pool->spare_.splice(pool->spare_.begin(), *unused);
    if (pool->spare_.size() > pool->most_spare_) pool->spare_.pop_back();
  });
  const std::scoped_lock lock(mutex_);
  if (const auto found = std::ranges::find(spare_, bytes, &Memory::bytes); found != spare_.end()) {
    lent->splice(lent->end(), spare_, found);
  } else {
    lent->push_back(std::make_unique<Memory>(*device_, bytes, Memory::Place::Device));
  }
  return {lent, lent->front().get()};
}

void ResultPool::download(const Memory& memory, const Array& out) {
  const Watcher uninterrupted({});  // A handler that dropped a result would wait for the lock.
  const auto bytes = static_cast<int64_t>(out.nbytes());
  vulkan::vk();  // which fails in a fork
  const std::scoped_lock lock(mutex_);
  if (!staging_ || staging_->bytes() < bytes)
    staging_.emplace(*device_, memory.bytes(), Memory::Place::Host);
  commands_.reset();
  commands_.begin();
  commands_.copy(memory, 0, *staging_, 0, bytes);
  commands_.barrier(vulkan::kTransfer, vulkan::kHost);
  commands_.end();
  commands_.execute(0);
  staging_->invalidate();
  std::copy_n(staging_->data(), bytes, out.data);
}

DeviceArray::DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool)
    : array_{dtype, shape, row_major_strides(shape)},
      pool_(std::move(pool)),
      memory_(pool_->take(static_cast<int64_t>(array_.nbytes()))) {}

const Memory* DeviceArray::memory_on(const vulkan::Device* device) const {
  return pool_ && pool_->device() == device ? memory_.get() : nullptr;
}

const Array& DeviceArray::on_host() const {
  if (!memory_) return array_;
  vulkan::vk();  // which fails in a fork
  const std::scoped_lock lock(mutex_);
  if (!downloaded_) downloaded_ = Array::of(copy_to_host());
  return *downloaded_;
}

Tensor DeviceArray::copy_to_host() const {
  if (!memory_) return cpu::copy_of(array_);
  Tensor copy(array_.dtype, array_.shape);
  pool_->download(*memory_, Array::of(copy));
  return copy;
}

}  // namespace pumice
