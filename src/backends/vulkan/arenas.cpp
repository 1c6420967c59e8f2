#include "backends/vulkan/arenas.h"

#include <algorithm>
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
  if (range.arena == Arena::Inputs) return *inputs_;
  if (range.arena == Arena::Results) return *results_;
  if (range.arena == Arena::Weights) return *weights_[range.allocation];
  return range.arena == Arena::State ? *states_[range.allocation] : *activations_[range.allocation];
}

int64_t Arenas::device_bytes() const {
  int64_t total = 0;
  for (const auto& memory : activations_) total += memory ? memory->bytes() : 0;
  for (const auto* arena : {&weights_, &states_, &saved_states_}) {
    for (const SharedMemory& memory : *arena) total += memory ? memory->bytes() : 0;
  }
  return total;
}

bool Arenas::reserve(const CommandList& plan, const std::vector<int64_t>& staging) {
  bool grew = false;
  const auto grow = [&](std::unique_ptr<Memory>& memory, int64_t bytes, Memory::Place place) {
    if (memory && memory->bytes() >= bytes) return;
    grew |= memory != nullptr;
    memory.reset();  // first, so that both never exist at once
    memory = std::make_unique<Memory>(*device_, bytes, place);
  };
  const auto grow_all = [&](auto& arena, const std::vector<int64_t>& sizes, Memory::Place place) {
    arena.resize(std::max(arena.size(), sizes.size()));
    for (size_t i = 0; i < sizes.size(); ++i) grow(arena[i], sizes[i], place);
  };
  grow_all(activations_, plan.activation_allocations, Memory::Place::Device);
  grow_all(staging_, staging, Memory::Place::Host);
  if (plan.input_bytes > 0) grow(inputs_, plan.input_bytes, Memory::Place::Mapped);
  if (plan.result_bytes > 0) grow(results_, plan.result_bytes, Memory::Place::Host);
  return grew;
}

void Arenas::with_staging(const Memory* in_place, void (Memory::*act)() const) const {
  for (const std::unique_ptr<Memory>& memory : staging_) {
    if (memory) (*memory.*act)();
  }
  if (in_place) (in_place->*act)();
}

}  // namespace pumice::vulkan
