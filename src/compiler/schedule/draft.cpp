#include "compiler/schedule/draft.h"

#include <algorithm>

#include "kernels/building/half_range.h"
#include "kernels/products/fragments.h"

namespace pumice {
namespace {

bool may_report_fault(const Kernel& kernel) {
  return std::ranges::count(kernel.scalars, Scalar::Kind::Checked, &Scalar::kind) != 0 ||
         std::ranges::any_of(kernel.stores, &Store::is_watched) || !kernel.watched_operands.empty();
}

}  // namespace

KernelBuilder Draft::builder_for(NodeId root) {
  const auto is_restricted = [&](int op) { return base_tier_ops.contains(op); };
  const bool base_tier = std::ranges::any_of(graph[root].origin.ops, is_restricted);
  return {graph,
          schedule.buffers,
          [this](NodeId id) { return buffers.to_read(id); },
          base_tier ? Features() : profile.features,
          profile.cores,
          profile.limits.shared_memory_bytes -
              templates::emulation_bytes(profile, templates::kMostFragmentThreads),
          [this, root] {
            std::optional<BufferId>& counters = schedule.stages[partition.stages[root]].counters;
            if (!counters)
              counters = buffers.add({DType::Int32, {profile.cores}}, Arena::Activations);
            return *counters;
          }};
}

void Draft::add_kernel(Kernel kernel, int stage, const std::set<BufferId>& logged) {
  if (kernel.rows == 0) return;
  for (const Store& store : kernel.stores) {
    if (schedule.buffers[store.buffer].arena == Arena::State && !logged.contains(store.buffer) &&
        !is_copied_aside(store.buffer))
      schedule.stages[stage].saved_states.push_back(store.buffer);
  }
  watch_stores(kernel, graph, schedule.buffers);
  if (may_report_fault(kernel))
    kernel.fault_buffer =
        buffers.add({DType::UInt8, {int64_t{sizeof(FaultRecord)}}}, Arena::Faults);
  schedule.stages[stage].levels.push_back({static_cast<int>(schedule.kernels.size())});
  schedule.kernels.push_back(std::move(kernel));
}

bool Draft::is_copied_aside(BufferId state) const {
  return std::ranges::any_of(schedule.stages, [&](const Stage& stage) {
    return std::ranges::count(stage.saved_states, state) != 0;
  });
}

}  // namespace pumice
