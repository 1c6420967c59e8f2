#include "compiler/schedule/order_kernels.h"

#include <algorithm>
#include <ranges>

namespace pumice {
namespace {

std::vector<std::vector<int>> in_fewest_levels(const std::vector<std::vector<int>>& levels,
                                               const std::vector<Kernel>& kernels) {
  // For each buffer, the first level in which it may be read, and written.
  std::map<BufferId, size_t> readable_from;
  std::map<BufferId, size_t> writable_from;
  std::vector<std::vector<int>> fewest;
  for (const int index : std::views::join(levels)) {
    const std::vector<BufferId> reads = kernels[index].reads();
    const std::vector<BufferId> writes = kernels[index].writes();
    size_t level = 0;
    for (const BufferId id : reads) level = std::max(level, readable_from[id]);
    for (const BufferId id : writes) level = std::max(level, writable_from[id]);
    for (const BufferId id : writes) readable_from[id] = level + 1;
    for (const BufferId id : joined(reads, writes))
      writable_from[id] = std::max(writable_from[id], level + 1);
    if (level == fewest.size()) fewest.emplace_back();
    fewest[level].push_back(index);
  }
  return fewest;
}

}  // namespace

void order_kernels(Schedule& schedule) {
  for (Stage& stage : schedule.stages)
    stage.levels = in_fewest_levels(stage.levels, schedule.kernels);
}

}  // namespace pumice
