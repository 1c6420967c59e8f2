#include "compiler/schedule/place_crossings.h"

#include <set>

namespace pumice {
namespace {

// Larger inputs go in pieces, so that the host and the device work at once.
constexpr int64_t kLargestInput = 1 << 20;
// Stores that are not side by side cross the bus one by one.
constexpr int64_t kLargestResult = 1 << 14;
constexpr int64_t kLargestArena = 16 * kLargestInput;

}  // namespace

void place_crossings(const Schedule& schedule, const DeviceProfile& profile,
                     const std::set<BufferId>& resident, CommandList& plan) {
  std::set<BufferId> sharing;  // a binding, which has one arena
  std::set<BufferId> read;     // or updated atomically
  for (const Kernel& kernel : schedule.kernels) {
    sharing.insert(kernel.pushed_offsets.begin(), kernel.pushed_offsets.end());
    for (const Binding& binding : kernel.bindings) {
      if (binding.reads) read.insert(binding.buffers[0]);
    }
    for (const Store& store : kernel.stores) {
      const bool is_narrow = size_of(schedule.buffers[store.buffer].type.dtype) < sizeof(uint32_t);
      if (store.combine || (is_narrow && !kernel.features.narrow_storage))
        read.insert(store.buffer);
    }
  }
  const auto move = [&](BufferId id, int64_t largest, Arena arena, int64_t& total) {
    Range& range = plan.buffers[id];
    if (range.arena != Arena::Activations || range.bytes > largest || sharing.contains(id) ||
        resident.contains(id) ||
        total + range.bytes > std::min(kLargestArena, profile.limits.allocation_bytes))
      return;
    range = {arena, 0, std::exchange(total, total + range.bytes), range.bytes};
  };
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : stage.uploads) {
      if (profile.features.mapped_memory) move(id, kLargestInput, Arena::Inputs, plan.input_bytes);
    }
    for (const BufferId id : stage.downloads) {
      if (!read.contains(id)) move(id, kLargestResult, Arena::Results, plan.result_bytes);
    }
  }
}

}  // namespace pumice
