#include "compiler/schedule/place_buffers.h"

#include <algorithm>

namespace pumice {
namespace {

int64_t padded_bytes(const Buffer& buffer, const DeviceProfile& profile) {
  return round_up(std::max<int64_t>(buffer.type.nbytes().hint(), 1), buffer_alignment(profile));
}

std::vector<int64_t> bytes_to_copy_aside(const Schedule& schedule) {
  std::vector<int64_t> bytes(schedule.state_allocations.size());
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : stage.saved_states) {
      const Buffer& state = schedule.buffers[id];
      bytes[state.allocation] =
          std::max(bytes[state.allocation], state.offset + state.type.nbytes().offset());
    }
  }
  return bytes;
}

}  // namespace

void place_buffers(Schedule& schedule, const Graph& graph, const DeviceProfile& profile,
                   const Layout& placed) {
  // Where it lies already, or else after the others. An allocation that exists cannot grow.
  const auto allocate = [&](Buffer& buffer, const std::vector<int64_t>& existing,
                            std::vector<int64_t>& sizes) {
    if (const Buffer* same = placed.find(graph, buffer)) {
      buffer.allocation = same->allocation;
      buffer.offset = same->offset;
      sizes[same->allocation] = existing[same->allocation];
      return;
    }
    const int64_t bytes = padded_bytes(buffer, profile);
    if (sizes.size() == existing.size() || sizes.back() + bytes > profile.limits.allocation_bytes)
      sizes.push_back(0);
    buffer.allocation = static_cast<int>(sizes.size()) - 1;
    buffer.offset = sizes.back();
    sizes.back() += bytes;
  };
  schedule.uses_layout = !placed.empty();
  schedule.weight_allocations.resize(placed.weight_allocations.size());
  schedule.state_allocations.resize(placed.state_allocations.size());
  for (Buffer& buffer : schedule.buffers) {
    if (buffer.arena == Arena::Weights) {
      allocate(buffer, placed.weight_allocations, schedule.weight_allocations);
    } else if (buffer.arena == Arena::State) {
      allocate(buffer, placed.state_allocations, schedule.state_allocations);
    } else if (buffer.arena == Arena::Faults) {
      buffer.offset = schedule.fault_bytes;
      schedule.fault_bytes += padded_bytes(buffer, profile);
    }
  }
  schedule.saved_state_bytes = bytes_to_copy_aside(schedule);
}

}  // namespace pumice
