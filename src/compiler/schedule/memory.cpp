#include "compiler/schedule/memory.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "compiler/schedule/place_activations.h"
#include "compiler/schedule/place_crossings.h"
#include "compiler/schedule/resize.h"

namespace pumice {
namespace {

// The part of a buffer that the kernel's positions count from.
Range range_of(const Kernel& kernel, BufferId id, const CommandList& plan) {
  Range range = plan.buffers[id];
  if (const auto access = std::ranges::find(kernel.accesses, id, &Access::buffer);
      access != kernel.accesses.end()) {
    range.offset += access->skipped_bytes;
    range.bytes -= access->skipped_bytes;
  }
  return range;
}

// Nothing if its buffers lie in different allocations.
std::optional<Range> window_of(const Kernel& kernel, const Binding& binding,
                               const CommandList& plan) {
  Range window = range_of(kernel, binding.buffers[0], plan);
  for (const BufferId id : binding.buffers) {
    const Range range = range_of(kernel, id, plan);
    if (range.allocation != window.allocation) return std::nullopt;
    const int64_t end = std::max(window.offset + window.bytes, range.offset + range.bytes);
    window.offset = std::min(window.offset, range.offset);
    window.bytes = end - window.offset;
  }
  return window;
}

// What has been touched since the last barrier.
class Hazards {
 public:
  /// Notes the accesses of a dispatch, and says whether a barrier must come before them.
  bool admit(const Kernel& kernel, const Dispatch& dispatch, const CommandList& plan) {
    constexpr size_t kMostPending = 256;  // beyond it, a barrier is cheaper than the search
    std::vector<Touch> own;
    for (size_t i = 0; i < kernel.bindings.size(); ++i) {
      const Binding& binding = kernel.bindings[i];
      if (!dispatch.reach.is_unbound) own.push_back({dispatch.bindings[i], binding.writes});
      for (const BufferId id : dispatch.reach.addressed) {
        if (std::ranges::count(binding.buffers, id) != 0)
          own.push_back({plan.buffers[id], binding.writes});
      }
    }
    std::erase_if(own, [](const Touch& access) {
      return access.range.arena == Arena::Weights || access.range.arena == Arena::Faults;
    });
    bool conflicts = pending_.size() > kMostPending;
    for (const Touch& access : own) {
      conflicts |= std::ranges::any_of(pending_, [&](const Touch& other) {
        return (other.writes || access.writes) && other.range.overlaps(access.range);
      });
    }
    if (conflicts) pending_.clear();
    pending_.insert(pending_.end(), own.begin(), own.end());
    return conflicts;
  }

 private:
  struct Touch {
    Range range;
    bool writes;
  };
  std::vector<Touch> pending_;
};

// Gives the dispatch a window on the binding's buffers or, where none can hold them, their
// addresses.
void reach_buffers(Dispatch& dispatch, const Kernel& kernel, const Binding& binding,
                   const CommandList& plan, const DeviceProfile& profile) {
  constexpr int64_t kOffsetUnit = 16;
  const Limits& limits = profile.limits;
  for (const BufferId id : binding.buffers) {
    if (plan.buffers[id].bytes > limits.allocation_bytes) {
      fail<DoesNotFit>("it needs a tensor of {} bytes, and the device's largest allocation is {}",
                       plan.buffers[id].bytes, limits.allocation_bytes);
    }
  }
  const std::optional<Range> window = window_of(kernel, binding, plan);
  const bool is_bound = window && window->bytes <= limits.binding_bytes;
  if (is_bound) {
    dispatch.bindings.push_back(*window);
  } else if (profile.features.device_addresses) {
    // The shader does not use the binding, which only has to be valid.
    dispatch.bindings.push_back(plan.buffers[binding.buffers[0]]);
    dispatch.bindings.back().bytes = kOffsetUnit;
    dispatch.reach.addressed = joined(dispatch.reach.addressed, binding.buffers);
    for (const BufferId id : binding.buffers)
      dispatch.addresses.push_back(range_of(kernel, id, plan));
    if (kernel.push_constant_bytes(dispatch.reach) > limits.push_constant_bytes)
      fail<DoesNotFit>("it needs more push constants than the device has");
  } else if (window) {
    fail<DoesNotFit>("it would bind {} bytes, and the device's limit is {}", window->bytes,
                     limits.binding_bytes);
  } else {
    fail<DoesNotFit>("it needs more storage buffers than the device has");
  }
  if (binding.buffers.size() == 1) return;
  for (const BufferId id : binding.buffers) {
    const int64_t offset =
        is_bound ? range_of(kernel, id, plan).offset - dispatch.bindings.back().offset : 0;
    dispatch.push_constants.push_back(static_cast<int32_t>(offset / kOffsetUnit));
  }
}

// Gives the dispatch addresses in place of all its bindings, if it has room for them.
void unbind(Dispatch& dispatch, const Kernel& kernel, const Limits& limits) {
  Reach reach{.is_unbound = true};
  for (const Binding& binding : kernel.bindings) reach.addressed.push_back(binding.buffers[0]);
  // A driver may compute an item's offset in 32 bits.
  const auto is_long = [](const Range& range) { return !std::in_range<int32_t>(range.bytes); };
  if (!dispatch.reach.addressed.empty() || !kernel.pushed_offsets.empty() ||
      std::ranges::any_of(dispatch.bindings, is_long) ||
      kernel.push_constant_bytes(reach) > limits.push_constant_bytes)
    return;
  dispatch.reach = std::move(reach);
  dispatch.addresses = std::exchange(dispatch.bindings, {});
}

Dispatch make_dispatch(const Schedule& schedule, int index, const CommandList& plan,
                       const DeviceProfile& profile, const Sizes& sizes) {
  const Kernel& kernel = schedule.kernels[index];
  Dispatch dispatch{index, {}, {0}};
  for (const Binding& binding : kernel.bindings)
    reach_buffers(dispatch, kernel, binding, plan, profile);
  if (profile.tuning.prefers_addresses && profile.features.device_addresses)
    unbind(dispatch, kernel, profile.limits);
  dispatch.reach.is_wide = push_sizes(dispatch, schedule, sizes);
  return dispatch;
}

// All but the dispatches and the sizes.
void add_transfers(CommandStage& commands, const Schedule& schedule, const Stage& stage,
                   const CommandList& plan) {
  std::map<BufferId, int> first_use;
  std::map<BufferId, int> last_write;
  const int count = static_cast<int>(commands.dispatches.size());
  for (int i = 0; i < count; ++i) {
    const Kernel& kernel = schedule.kernels[commands.dispatches[i].kernel];
    for (const Access& access : kernel.accesses) first_use.try_emplace(access.buffer, i);
    for (const Store& store : kernel.stores) last_write[store.buffer] = i;
  }
  for (const BufferId id : stage.uploads)
    commands.uploads.push_back({id, 0, first_use.try_emplace(id, 0).first->second,
                                plan.buffers[id].arena == Arena::Inputs});
  for (const BufferId id : stage.downloads)
    commands.downloads.push_back({id, 0, last_write.try_emplace(id, count - 1).first->second + 1,
                                  plan.buffers[id].arena == Arena::Results});
  commands.saved_states = stage.saved_states;
  commands.cleared = stage.counters;
  for (const UndoLog& log : stage.undo_logs) {
    const TensorType& state = schedule.buffers[log.state].type;
    commands.undos.push_back(
        {log, 0, static_cast<int64_t>(size_of(state.dtype)), state.size().offset()});
  }
}

// A large tensor needs little: its call takes far longer than planning does.
int64_t with_room(int64_t bytes) {
  constexpr int64_t kMostSpareBytes = 4 << 20;
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes))),
                  round_up(bytes, kMostSpareBytes));
}

}  // namespace

CommandList plan_memory(const Schedule& schedule, const DeviceProfile& profile, const Sizes& sizes,
                        Fit fit, const std::set<BufferId>& resident) {
  CommandList plan;
  for (const Buffer& buffer : schedule.buffers) {
    int64_t bytes = std::max<int64_t>(room_for(buffer.type).nbytes_at(sizes), 1);
    if (fit == Fit::Roomy && std::ranges::any_of(buffer.type.shape, &Expr::uses_symbols))
      bytes = with_room(bytes);
    plan.buffers.push_back({buffer.arena, buffer.allocation, buffer.offset,
                            round_up(bytes, buffer_alignment(profile))});
  }
  place_activations(schedule, profile.limits, sizes, fit == Fit::KeepAll, plan);
  place_crossings(schedule, profile, resident, plan);

  std::vector<Rejection> rejections;
  for (const Stage& stage : schedule.stages) {
    CommandStage& commands = plan.stages.emplace_back();
    std::vector<Dispatch>& dispatches = commands.dispatches;
    Hazards hazards;
    for (const int index : std::views::join(stage.levels)) {
      const Kernel& kernel = schedule.kernels[index];
      if (!kernel.runs_at(sizes)) continue;
      try {
        dispatches.push_back(make_dispatch(schedule, index, plan, profile, sizes));
        dispatches.back().needs_barrier = hazards.admit(kernel, dispatches.back(), plan);
      } catch (const Error& error) {
        rejections.emplace_back(kernel.ops, error);
      }
    }
    add_transfers(commands, schedule, stage, plan);
    size_transfers(commands, schedule, sizes);
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return plan;
}

}  // namespace pumice
