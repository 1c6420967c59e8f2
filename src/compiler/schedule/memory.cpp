#include "compiler/schedule/memory.h"

#include <algorithm>
#include <limits>

#include "ir/deep_products.h"
#include "kernels/building/wide_integers.h"

namespace pumice {
namespace {

struct Lifetime {
  BufferId buffer;
  int first = std::numeric_limits<int>::max();
  int last = -1;
};

// Time counts uploads, each level and downloads, stage after stage.
std::vector<Lifetime> find_lifetimes(const Schedule& schedule, const Sizes& sizes, int& end) {
  std::vector<Lifetime> lifetimes;
  for (BufferId id = 0; id < std::ssize(schedule.buffers); ++id) lifetimes.push_back({id});
  const auto touch = [&](const std::vector<BufferId>& ids, int time) {
    for (const BufferId id : ids) {
      lifetimes[id].first = std::min(lifetimes[id].first, time);
      lifetimes[id].last = std::max(lifetimes[id].last, time);
    }
  };
  end = 0;
  for (const Stage& stage : schedule.stages) {
    touch(stage.uploads, end++);
    for (const std::vector<int>& level : stage.levels) {
      for (const int index : level) {
        const Kernel& kernel = schedule.kernels[index];
        if (!kernel.runs_at(sizes)) continue;
        for (const Binding& binding : kernel.bindings) touch(binding.buffers, end);
      }
      ++end;
    }
    touch(stage.downloads, end++);
  }
  for (const Stage& stage : schedule.stages) {
    for (const UndoLog& log : stage.undo_logs) touch({log.values, log.positions}, end - 1);
  }
  std::erase_if(lifetimes, [&](const Lifetime& life) {
    return life.last < 0 || schedule.buffers[life.buffer].arena != Arena::Activations;
  });
  return lifetimes;
}

// The lowest place that overlaps none of `taken`, which is in order. One that is larger than any
// allocation gets its own, and its kernels are rejected.
void find_place(Range& range, const std::vector<Range>& taken, int64_t allocation_bytes) {
  range.allocation = 0;
  range.offset = 0;
  for (const Range& other : taken) {
    if (!range.overlaps(other)) continue;
    range.offset = other.offset + other.bytes;
    if (range.offset + range.bytes <= allocation_bytes) continue;
    ++range.allocation;
    range.offset = 0;
  }
}

// Largest first, each at the lowest place that is free for its whole life.
void place_activations(const Schedule& schedule, const Limits& limits, const Sizes& sizes,
                       CommandList& plan, bool keep_all) {
  int end = 0;
  std::vector<Lifetime> lifetimes = find_lifetimes(schedule, sizes, end);
  std::ranges::stable_sort(lifetimes, std::greater(),
                           [&](const Lifetime& life) { return plan.buffers[life.buffer].bytes; });
  std::vector<std::vector<BufferId>> alive(end);
  std::vector<int64_t> live_bytes(end);
  std::vector<BufferId> seen_by(schedule.buffers.size(), -1);
  std::vector<int64_t>& allocations = plan.activation_allocations;
  for (const Lifetime& life : lifetimes) {
    Range& range = plan.buffers[life.buffer];
    std::vector<Range> taken;
    for (int time = life.first; time <= life.last; ++time) {
      for (const BufferId other : alive[time]) {
        if (std::exchange(seen_by[other], life.buffer) != life.buffer)
          taken.push_back(plan.buffers[other]);
      }
      alive[time].push_back(life.buffer);
      plan.live_bytes = std::max(plan.live_bytes, live_bytes[time] += range.bytes);
    }
    for (int i = 0; keep_all && i < std::ssize(allocations); ++i)
      taken.push_back({Arena::Activations, i, 0, allocations[i]});
    std::ranges::sort(taken, {},
                      [](const Range& other) { return std::pair(other.allocation, other.offset); });
    find_place(range, taken, limits.allocation_bytes);
    if (range.allocation == std::ssize(allocations)) allocations.push_back(0);
    allocations[range.allocation] =
        std::max(allocations[range.allocation], range.offset + range.bytes);
  }
}

// Nothing if its buffers lie in different allocations.
std::optional<Range> window_of(const Binding& binding, const CommandList& plan) {
  Range window = plan.buffers[binding.buffers[0]];
  for (const BufferId id : binding.buffers) {
    const Range& range = plan.buffers[id];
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
    std::vector<Access> own;
    for (size_t i = 0; i < kernel.bindings.size(); ++i) {
      const Binding& binding = kernel.bindings[i];
      own.push_back({dispatch.bindings[i], binding.writes});
      for (const BufferId id : dispatch.reach.addressed) {
        if (std::ranges::count(binding.buffers, id) != 0)
          own.push_back({plan.buffers[id], binding.writes});
      }
    }
    std::erase_if(own, [](const Access& access) {
      return access.range.arena == Arena::Weights || access.range.arena == Arena::Faults;
    });
    bool conflicts = pending_.size() > kMostPending;
    for (const Access& access : own) {
      conflicts |= std::ranges::any_of(pending_, [&](const Access& other) {
        return (other.writes || access.writes) && other.range.overlaps(access.range);
      });
    }
    if (conflicts) pending_.clear();
    pending_.insert(pending_.end(), own.begin(), own.end());
    return conflicts;
  }

 private:
  struct Access {
    Range range;
    bool writes;
  };
  std::vector<Access> pending_;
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
  const std::optional<Range> window = window_of(binding, plan);
  const bool is_bound = window && window->bytes <= limits.binding_bytes;
  if (is_bound) {
    dispatch.bindings.push_back(*window);
  } else if (profile.features.device_addresses) {
    // The shader does not use the binding, which only has to be valid.
    dispatch.bindings.push_back(plan.buffers[binding.buffers[0]]);
    dispatch.bindings.back().bytes = kOffsetUnit;
    dispatch.reach.addressed = joined(dispatch.reach.addressed, binding.buffers);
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
    const int64_t offset = is_bound ? plan.buffers[id].offset - dispatch.bindings.back().offset : 0;
    dispatch.push_constants.push_back(static_cast<int32_t>(offset / kOffsetUnit));
  }
}

Dispatch make_dispatch(const Schedule& schedule, int index, const CommandList& plan,
                       const DeviceProfile& profile, const Sizes& sizes) {
  constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max() - (1 << 16);
  const Kernel& kernel = schedule.kernels[index];
  Dispatch dispatch{index, {}, {0}};
  for (const Binding& binding : kernel.bindings) {
    reach_buffers(dispatch, kernel, binding, plan, profile);
    for (const BufferId id : binding.buffers) {
      if (schedule.buffers[id].type.size().evaluate(sizes) > kMostElements) {
        fail<DoesNotFit>("a tensor has more elements than 32-bit indices reach");
      }
    }
  }
  for (const Expr& extent : {kernel.batch, kernel.rows, kernel.columns, kernel.depth}) {
    if (extent.evaluate(sizes) > kMostElements)
      fail<DoesNotFit>("it has more work than 32-bit indices reach");
  }
  const bool is_product = kernel.anchor != kNoNode;
  if (is_product && !kernel.depth.is_constant() &&
      kernel.depth.evaluate(sizes) > kDeepestPlainProduct)
    fail<DoesNotFit>("a plain sum of so many products would lose precision");
  for (const int symbol : kernel.pushed_symbols)
    dispatch.push_constants.push_back(static_cast<int32_t>(sizes.at(symbol)));
  dispatch.reach.is_wide = needs_wide_integers(kernel, sizes);
  return dispatch;
}

CommandStage without_dispatches(const Schedule& schedule, const Stage& stage, const Sizes& sizes) {
  const auto type_of = [&](BufferId id) -> const TensorType& { return schedule.buffers[id].type; };
  CommandStage commands{.saved_states = stage.saved_states};
  for (const BufferId id : stage.uploads)
    commands.uploads.push_back({id, type_of(id).nbytes().evaluate(sizes)});
  for (const BufferId id : stage.downloads)
    commands.downloads.push_back({id, type_of(id).nbytes().evaluate(sizes)});
  for (const UndoLog& log : stage.undo_logs) {
    const TensorType& state = type_of(log.state);
    commands.undos.push_back({log, type_of(log.positions).size().evaluate(sizes),
                              static_cast<int64_t>(size_of(state.dtype)), state.size().offset()});
  }
  return commands;
}

}  // namespace

CommandList plan_memory(const Schedule& schedule, const DeviceProfile& profile, const Sizes& sizes,
                        bool keep_all) {
  CommandList plan;
  for (const Buffer& buffer : schedule.buffers) {
    const int64_t bytes = std::max<int64_t>(buffer.type.nbytes().evaluate(sizes), 1);
    plan.buffers.push_back({buffer.arena, buffer.allocation, buffer.offset,
                            round_up(bytes, buffer_alignment(profile))});
  }
  place_activations(schedule, profile.limits, sizes, plan, keep_all);

  std::vector<Rejection> rejections;
  for (const Stage& stage : schedule.stages) {
    std::vector<Dispatch>& dispatches =
        plan.stages.emplace_back(without_dispatches(schedule, stage, sizes)).dispatches;
    Hazards hazards;
    for (const std::vector<int>& level : stage.levels) {
      for (const int index : level) {
        const Kernel& kernel = schedule.kernels[index];
        if (!kernel.runs_at(sizes)) continue;
        try {
          dispatches.push_back(make_dispatch(schedule, index, plan, profile, sizes));
          dispatches.back().needs_barrier = hazards.admit(kernel, dispatches.back(), plan);
        } catch (const Error& error) {
          rejections.emplace_back(kernel.ops, error);
        }
      }
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return plan;
}

}  // namespace pumice
