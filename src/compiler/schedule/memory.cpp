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

// Largest first, each at the lowest offset that is free for its whole life.
void place_activations(const Schedule& schedule, const Sizes& sizes, CommandList& plan,
                       bool keep_all) {
  int end = 0;
  std::vector<Lifetime> lifetimes = find_lifetimes(schedule, sizes, end);
  std::ranges::stable_sort(lifetimes, std::greater(),
                           [&](const Lifetime& life) { return plan.buffers[life.buffer].bytes; });
  std::vector<std::vector<BufferId>> alive(end);
  std::vector<int64_t> live_bytes(end);
  std::vector<BufferId> seen_by(schedule.buffers.size(), -1);
  for (const Lifetime& life : lifetimes) {
    Range& range = plan.buffers[life.buffer];
    std::vector<std::pair<int64_t, int64_t>> taken;
    for (int time = life.first; time <= life.last; ++time) {
      for (const BufferId other : alive[time]) {
        if (std::exchange(seen_by[other], life.buffer) == life.buffer) continue;
        taken.emplace_back(plan.buffers[other].offset, plan.buffers[other].bytes);
      }
      alive[time].push_back(life.buffer);
      plan.live_bytes = std::max(plan.live_bytes, live_bytes[time] += range.bytes);
    }
    std::ranges::sort(taken);
    range.offset = keep_all ? plan.activation_bytes : 0;
    for (const auto& [offset, bytes] : taken) {
      if (range.offset + range.bytes <= offset) break;
      range.offset = std::max(range.offset, offset + bytes);
    }
    plan.activation_bytes = std::max(plan.activation_bytes, range.offset + range.bytes);
  }
}

Range window_of(const Binding& binding, const CommandList& plan) {
  Range window = plan.buffers[binding.buffers[0]];
  for (const BufferId id : binding.buffers) {
    const Range& range = plan.buffers[id];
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
  bool admit(const Kernel& kernel, const std::vector<Range>& windows) {
    constexpr size_t kMostPending = 256;  // beyond it, a barrier is cheaper than the search
    bool conflicts = pending_.size() > kMostPending;
    for (size_t i = 0; i < windows.size(); ++i) {
      conflicts |= std::ranges::any_of(pending_, [&](const auto& access) {
        return (access.second || kernel.bindings[i].writes) && access.first.overlaps(windows[i]);
      });
    }
    if (conflicts) pending_.clear();
    for (size_t i = 0; i < windows.size(); ++i) {
      if (windows[i].arena != Arena::Weights && windows[i].arena != Arena::Faults)
        pending_.emplace_back(windows[i], kernel.bindings[i].writes);
    }
    return conflicts;
  }

 private:
  std::vector<std::pair<Range, bool>> pending_;
};

Dispatch make_dispatch(const Schedule& schedule, int index, const CommandList& plan,
                       const DeviceProfile& profile, const Sizes& sizes) {
  constexpr int64_t kOffsetUnit = 16;
  constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max() - (1 << 16);
  const Kernel& kernel = schedule.kernels[index];
  Dispatch dispatch{index, {}, {0}};
  for (const Binding& binding : kernel.bindings) {
    const Range window = window_of(binding, plan);
    if (window.bytes > profile.limits.binding_bytes) {
      fail<DoesNotFit>("it would bind {} bytes, and the device's limit is {}", window.bytes,
                       profile.limits.binding_bytes);
    }
    dispatch.bindings.push_back(window);
    for (const BufferId id : binding.buffers) {
      if (schedule.buffers[id].type.size().evaluate(sizes) > kMostElements) {
        fail<DoesNotFit>("a tensor has more elements than 32-bit indices reach");
      }
      if (binding.buffers.size() == 1) continue;
      dispatch.push_constants.push_back(
          static_cast<int32_t>((plan.buffers[id].offset - window.offset) / kOffsetUnit));
    }
  }
  for (const Expr& extent : {kernel.batch, kernel.rows, kernel.columns, kernel.depth}) {
    if (extent.evaluate(sizes) > kMostElements)
      fail<DoesNotFit>("it has more work than 32-bit indices reach");
  }
  if (!kernel.depth.is_constant() && kernel.depth.evaluate(sizes) > kDeepestPlainProduct)
    fail<DoesNotFit>("a plain sum of so many products would lose precision");
  for (const int symbol : kernel.pushed_symbols)
    dispatch.push_constants.push_back(static_cast<int32_t>(sizes.at(symbol)));
  dispatch.is_wide = needs_wide_integers(kernel, sizes);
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
  place_activations(schedule, sizes, plan, keep_all);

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
          dispatches.back().needs_barrier = hazards.admit(kernel, dispatches.back().bindings);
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
