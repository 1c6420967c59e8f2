#include "runtime/states.h"

#include <cstring>

#include "backends/cpu/blocks.h"
#include "backends/vulkan/transfers.h"

namespace pumice {
namespace {

vulkan::Span span_of(const States::Slot& slot, const States::Place& place) {
  return {place.memory.get(), place.offset,
          slot.initial.size() * static_cast<int64_t>(size_of(slot.initial.dtype))};
}

bool is_all_zeros(const Array& array) {
  const size_t size = array.nbytes();
  return size > 0 && array.is_contiguous() && array.data[0] == std::byte{} &&
         std::memcmp(array.data, array.data + 1, size - 1) == 0;
}

}  // namespace

States::Slot& States::slot_for(const StoredArray& initial) {
  for (auto [at, end] = slots_.equal_range(initial.bytes.place()); at != end; ++at) {
    if (at->second.initial == initial) return at->second;
  }
  return slots_.emplace(initial.bytes.place(), Slot{initial})->second;
}

vulkan::SharedMemory States::memory_for(const std::shared_ptr<Allocation>& allocation) {
  if (!allocation) return nullptr;
  std::erase_if(memories_, [](const auto& entry) { return entry.second.expired(); });
  vulkan::SharedMemory memory = memories_[allocation].lock();
  if (!memory)
    memories_[allocation] = memory = vulkan::make_shared_on<vulkan::Memory>(
        device_, allocation->bytes, vulkan::Memory::Place::Device);
  return memory;
}

void States::require_intact() const {
  if (is_lost)
    fail<DeviceError>("the device failed in the middle of a call, and the state is lost. Reset it");
}

Array States::read(const Slot& slot) const {
  if (slot.is_private) return Array::of(cpu::copy_of(slot.value.value()));
  if (!slot.place.memory) return slot.value ? *slot.value : slot.initial.read();
  Array value = Array::allocate(slot.initial.dtype, slot.initial.shape);
  vulkan::download(*device_, span_of(slot, slot.place), value.data);
  return value;
}

void States::move_to_host(Slot& slot) {
  require_intact();
  const bool is_initial = !slot.place.memory && !slot.value;
  slot.value = read(slot);
  // An empty cache then takes memory only as it fills.
  if (is_initial && is_all_zeros(*slot.value)) {
    const Bytes zeros = Bytes::zeros(slot.value->nbytes());
    slot.value->data = zeros.data.data();
    slot.value->owner = zeros.owner;
    slot.is_private = true;
  }
  slot.place = {};
}

void States::write_in_place(const Wanted& slots, const std::vector<Array>& values) const {
  std::vector<vulkan::Span> spans;
  for (const auto& [slot, place] : slots) spans.push_back(span_of(*slot, place));
  vulkan::upload(*device_, spans, [&](size_t i, std::byte* out) {
    cpu::convert_into(values[i], values[i].dtype, out);
  });
}

void States::arrange(const Wanted& wanted) {
  require_intact();
  Wanted leaving;
  std::vector<Array> values;
  for (const auto& [slot, place] : wanted) {
    if (slot->place == place && (place.memory || slot->value)) continue;
    move_to_host(*slot);
    if (!place.memory) continue;
    leaving.emplace_back(slot, place);
    values.push_back(*slot->value);
  }
  if (leaving.empty()) return;
  write_in_place(leaving, values);
  for (const auto& [slot, place] : leaving) {
    slot->place = place;
    slot->value.reset();
    slot->is_private = false;
  }
}

void States::reset(std::shared_ptr<vulkan::Device> device) {
  if (device != device_) memories_.clear();
  for (auto& [key, slot] : slots_) {
    slot.place = {};
    slot.value.reset();
    slot.is_private = false;
  }
  device_ = std::move(device);
  is_lost = false;
}

}  // namespace pumice
