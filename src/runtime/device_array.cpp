#include "runtime/device_array.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/blocks.h"
#include "base/fail.h"
#include "base/progress.h"
#include "ir/expr.h"

namespace pumice {

using vulkan::Memory;

namespace {

// Eight sizes for each doubling, so that results of changing shapes find memory that fits.
int64_t size_class_of(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(bytes / 8, 256)));
  return round_up(std::max<int64_t>(bytes, 1), step);
}

}  // namespace

vulkan::SharedMemory ResultPool::take(int64_t bytes) {
  bytes = size_class_of(bytes);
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

const Memory& ResultPool::staging_for(int64_t bytes) {
  if (!staging_ || staging_->bytes() < bytes)
    staging_.emplace(*device_, size_class_of(bytes), Memory::Place::Host);
  return *staging_;
}

void ResultPool::download(const vulkan::Span& span, std::byte* out) {
  const Watcher uninterrupted({});  // A handler that dropped a result would wait for the lock.
  vulkan::require_no_fork();
  const std::scoped_lock lock(mutex_);
  const Memory& staging = staging_for(span.bytes);
  commands_.reset();
  commands_.begin();
  commands_.copy(*span.memory, span.offset, staging, 0, span.bytes);
  commands_.barrier(vulkan::kTransfer, vulkan::kHost);
  commands_.end();
  commands_.execute(0);
  staging.invalidate();
  std::copy_n(staging.data(), span.bytes, out);
}

void ResultPool::write(const std::vector<Write>& writes) {
  constexpr int64_t kAlignment = 64;
  const Watcher uninterrupted({});
  int64_t staged = 0;
  for (const auto& [from, to] : writes) {
    if (std::holds_alternative<Array>(from)) staged += round_up(to.bytes, kAlignment);
  }
  const std::scoped_lock lock(mutex_);
  const Memory* staging = staged > 0 ? &staging_for(staged) : nullptr;
  commands_.reset();
  commands_.begin();
  int64_t offset = 0;
  for (const auto& [from, to] : writes) {
    if (const auto* span = std::get_if<vulkan::Span>(&from)) {
      commands_.copy(*span->memory, span->offset, *to.memory, to.offset, to.bytes);
    } else if (staging) {
      const auto& array = std::get<Array>(from);
      cpu::convert_into(array, array.dtype, staging->data() + offset);
      commands_.copy(*staging, offset, *to.memory, to.offset, to.bytes);
      offset += round_up(to.bytes, kAlignment);
    }
  }
  commands_.end();
  if (staging) staging->flush();
  commands_.execute(0);
}

DeviceArray::DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool)
    : array_{dtype, shape, row_major_strides(shape)},
      pool_(std::move(pool)),
      memory_(pool_->take(static_cast<int64_t>(array_.nbytes()))) {}

DeviceArray::DeviceArray(DType dtype, const Extents& shape, std::shared_ptr<ResultPool> pool,
                         VkBuffer buffer, int64_t offset, std::shared_ptr<void> owner)
    : array_{dtype, shape, row_major_strides(shape), nullptr, std::move(owner)},
      pool_(std::move(pool)),
      memory_(std::make_shared<Memory>(*pool_->device(), buffer,
                                       offset + static_cast<int64_t>(array_.nbytes()))),
      offset_(offset),
      is_aliased_(true) {}

DeviceArray::DeviceArray(const DeviceArray& whole, int64_t first, int64_t count)
    : array_(whole.array_),
      pool_(whole.pool_),
      memory_(whole.memory_),
      offset_(whole.offset_),
      is_aliased_(true) {
  if (array_.rank() == 0 || first < 0 || count < 0 || first + count > array_.shape[0])
    fail("an array of shape {} has no {} rows from {}", array_.shape, count, first);
  array_.shape[0] = count;
  const int64_t skipped = first * array_.strides[0] * static_cast<int64_t>(size_of(array_.dtype));
  memory_ ? void(offset_ += skipped) : void(array_.data += skipped);
}

Array DeviceArray::on_host() const {
  if (!memory_) return array_;
  if (is_aliased_) return Array::of(copy_to_host());
  vulkan::require_no_fork();
  const std::scoped_lock lock(mutex_);
  if (!downloaded_) downloaded_ = Array::of(copy_to_host());
  return *downloaded_;
}

void DeviceArray::forget_download() const noexcept {
  const std::scoped_lock lock(mutex_);
  downloaded_.reset();
}

void DeviceArray::read_into(std::byte* out) const {
  memory_ ? pool_->download(span(), out) : cpu::convert_into(array_, array_.dtype, out);
}

Tensor DeviceArray::copy_to_host() const {
  Tensor copy(array_.dtype, array_.shape);
  read_into(copy.data<std::byte>());
  return copy;
}

}  // namespace pumice
