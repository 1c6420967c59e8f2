#include <algorithm>
#include <cstring>

#include "backends/vulkan/executor.h"
#include "base/progress.h"

namespace pumice::vulkan {

Arenas::Arenas(std::shared_ptr<Device> device, const Schedule& schedule)
    : device_(std::move(device)),
      schedule_(schedule),
      state_(*device_, schedule.state_bytes, Memory::Place::Device) {
  for (const int64_t bytes : schedule.weight_allocations)
    weights_.emplace_back(*device_, bytes, Memory::Place::Device);
  if (schedule.saved_state_bytes > 0)
    saved_states_.emplace(*device_, schedule.saved_state_bytes, Memory::Place::Device);
  if (schedule.fault_bytes > 0)
    faults_.emplace(*device_, schedule.fault_bytes, Memory::Place::Host);
  clear_faults();
}

FaultRecord Arenas::fault_in(BufferId buffer) const {
  FaultRecord record{};
  std::memcpy(&record, faults_.value().data() + schedule_.buffers[buffer].offset, sizeof(record));
  return record;
}

void Arenas::clear_faults() const {
  if (!faults_) return;
  std::memset(faults_->data(), 0, faults_->bytes());
  faults_->flush();
}

void Arenas::fetch_faults() const {
  if (faults_) faults_->invalidate();
}

const Memory& Arenas::memory_of(const Range& range) const {
  if (range.arena == Arena::Faults) return faults_.value();
  if (range.arena == Arena::Weights) return weights_[range.allocation];
  return range.arena == Arena::State ? state_ : *activations_;
}

int64_t Arenas::device_bytes() const {
  int64_t total =
      state_.bytes() + schedule_.saved_state_bytes + (activations_ ? activations_->bytes() : 0);
  for (const Memory& memory : weights_) total += memory.bytes();
  return total;
}

bool Arenas::reserve(int64_t activation_bytes, int64_t staging_bytes) {
  const auto grow = [&](std::unique_ptr<Memory>& memory, int64_t bytes, Memory::Place place) {
    if (memory && memory->bytes() >= bytes) return false;
    memory.reset();  // first, so that both never exist at once
    memory = std::make_unique<Memory>(*device_, bytes, place);
    return true;
  };
  const bool grew = grow(activations_, activation_bytes, Memory::Place::Device);
  return grow(staging_, staging_bytes, Memory::Place::Host) || grew;
}

// A batch at a time, so that the host never holds a second copy of all the weights.
void Arenas::upload(const std::vector<BufferId>& buffers,
                    const std::function<void(BufferId, std::byte*)>& fill) const {
  constexpr int64_t kBatchBytes = int64_t{16} << 20;
  constexpr int64_t kAlignment = 64;
  const auto bytes_of = [&](BufferId id) { return schedule_.buffers[id].type.nbytes().offset(); };
  int64_t largest = 0;
  int64_t total = 0;
  for (const BufferId id : buffers) {
    largest = std::max(largest, bytes_of(id));
    total += round_up(bytes_of(id), kAlignment);
  }
  if (total == 0) return;
  Progress progress("loading weights", total);
  const Memory staging(*device_, std::max(largest, std::min(total, kBatchBytes)),
                       Memory::Place::Host);
  for (auto next = buffers.begin(); next != buffers.end();) {
    Commands commands(*device_);
    commands.begin();
    for (int64_t used = 0; next != buffers.end() && used + bytes_of(*next) <= staging.bytes();
         ++next) {
      const Buffer& buffer = schedule_.buffers[*next];
      fill(*next, staging.data() + used);
      commands.copy(staging, used, memory_of({buffer.arena, buffer.allocation}), buffer.offset,
                    bytes_of(*next));
      used += round_up(bytes_of(*next), kAlignment);
      progress.advance(bytes_of(*next));
    }
    commands.end();
    staging.flush();
    commands.execute(0);
  }
}

void Arenas::download(const Range& range, std::byte* out) const {
  const Memory staging(*device_, range.bytes, Memory::Place::Host);
  Commands commands(*device_);
  commands.begin();
  commands.copy(memory_of(range), range.offset, staging, 0, range.bytes);
  commands.barrier(kTransfer, kHost);
  commands.end();
  commands.execute(0);
  staging.invalidate();
  std::memcpy(out, staging.data(), range.bytes);
}

}  // namespace pumice::vulkan
