#include "compiler/schedule/place_activations.h"

#include <algorithm>
#include <bit>
#include <limits>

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
    if (stage.counters) touch({*stage.counters}, end);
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

/// An allocation, and an offset in it.
using Place = std::pair<int, int64_t>;

// Ranges of memory, of which those that meet are joined.
class Ranges {
 public:
  void add(Place begin, Place end) {
    auto next = ends_.upper_bound(begin);
    if (next != ends_.begin() && std::prev(next)->second >= begin) --next;
    for (; next != ends_.end() && next->first <= end; next = ends_.erase(next)) {
      begin = std::min(begin, next->first);
      end = std::max(end, next->second);
    }
    ends_.emplace_hint(next, begin, end);
  }

  /// The end of the last range that overlaps this one, or else `begin`.
  Place end_of_overlap(Place begin, Place end) const {
    const auto after = ends_.lower_bound(end);
    return after == ends_.begin() ? begin : std::max(begin, std::prev(after)->second);
  }

 private:
  std::map<Place, Place> ends_;
};

// What is taken at each time, in a binary tree of periods. Any lifetime is a few of those, so no
// step looks at every buffer that is alive.
class Calendar {
 public:
  explicit Calendar(int times)
      : leaves_(static_cast<int>(std::bit_ceil(static_cast<unsigned>(times)))),
        periods_(2 * size_t(leaves_)) {}

  /// Takes the lowest place that is free. What is larger than any allocation gets its own, and its
  /// kernels are rejected.
  Place take(const Lifetime& life, int64_t bytes, int64_t allocation_bytes) {
    std::vector<const Ranges*> taken;
    visit(life, [&](Period& period, bool is_within) {
      taken.push_back(is_within ? &period.ever : &period.throughout);
    });
    Place place{0, 0};
    const auto end = [&] { return Place{place.first, place.second + bytes}; };
    for (size_t next = 0, clear = 0; clear < taken.size(); next = (next + 1) % taken.size()) {
      const Place after = taken[next]->end_of_overlap(place, end());
      clear = after == place ? clear + 1 : 0;
      place = after;
      if (place.second > 0 && end().second > allocation_bytes) place = {place.first + 1, 0};
    }
    visit(life, [&](Period& period, bool is_within) {
      period.ever.add(place, end());
      if (is_within) period.throughout.add(place, end());
    });
    return place;
  }

 private:
  struct Period {
    Ranges throughout;
    Ranges ever;  // but for what its ancestors have throughout
  };

  void visit(const Lifetime& life, const auto& visitor) { visit(life, visitor, 1, 0, leaves_); }
  void visit(const Lifetime& life, const auto& visitor, int period, int first, int length) {
    if (life.last < first || life.first >= first + length) return;
    const bool is_within = life.first <= first && first + length - 1 <= life.last;
    visitor(periods_[period], is_within);
    if (is_within) return;
    visit(life, visitor, 2 * period, first, length / 2);
    visit(life, visitor, 2 * period + 1, first + length / 2, length / 2);
  }

  int leaves_;
  std::vector<Period> periods_;
};

}  // namespace

void place_activations(const Schedule& schedule, const Limits& limits, const Sizes& sizes,
                       bool keep_all, CommandList& plan) {
  int end = 0;
  std::vector<Lifetime> lifetimes = find_lifetimes(schedule, sizes, end);
  std::ranges::stable_sort(lifetimes, std::greater(),
                           [&](const Lifetime& life) { return plan.buffers[life.buffer].bytes; });
  Calendar calendar(end);
  std::vector<int64_t> changes(end + 1);  // of the bytes that are alive
  std::vector<int64_t>& allocations = plan.activation_allocations;
  for (const Lifetime& life : lifetimes) {
    Range& range = plan.buffers[life.buffer];
    changes[life.first] += range.bytes;
    changes[life.last + 1] -= range.bytes;
    std::tie(range.allocation, range.offset) = calendar.take(
        keep_all ? Lifetime{life.buffer, 0, end} : life, range.bytes, limits.allocation_bytes);
    if (range.allocation == std::ssize(allocations)) allocations.push_back(0);
    allocations[range.allocation] =
        std::max(allocations[range.allocation], range.offset + range.bytes);
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  plan.live_bytes = std::ranges::max(changes);
}

}  // namespace pumice
