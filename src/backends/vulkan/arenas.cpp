#include "backends/vulkan/arenas.h"

#include <cstring>

namespace pumice::vulkan {

Arenas::Arenas(std::shared_ptr<Device> device, std::vector<SharedMemory> states,
               const std::vector<int64_t>& saved_state_bytes, int64_t fault_bytes)
    : device_(std::move(device)), states_(std::move(states)) {
  for (const int64_t bytes : saved_state_bytes)
    saved_states_.push_back(
        bytes > 0 ? make_shared_on<Memory>(device_, bytes, Memory::Place::Device) : nullptr);
  if (fault_bytes > 0) faults_.emplace(*device_, fault_bytes, Memory::Place::Host);
  clear_faults();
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
  if (range.arena == Arena::Weights) return *weights_[range.allocation];
  return range.arena == Arena::State ? *states_[range.allocation] : *activations_;
}

int64_t Arenas::device_bytes() const {
  int64_t total = activations_ ? activations_->bytes() : 0;
  for (const auto* arena : {&weights_, &states_, &saved_states_}) {
    for (const SharedMemory& memory : *arena) total += memory ? memory->bytes() : 0;
  }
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

}  // namespace pumice::vulkan
