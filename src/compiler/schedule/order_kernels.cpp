#include "compiler/schedule/order_kernels.h"

#include <algorithm>
#include <ranges>

namespace pumice {
namespace {

// Of the kernels that make one root at different sizes only one runs, so they share a level.
std::vector<std::vector<int>> with_choices_together(const std::vector<std::vector<int>>& levels,
                                                    const std::vector<Kernel>& kernels) {
  std::vector<std::vector<int>> all;
  for (const int index : std::views::join(levels)) {
    const Kernel& kernel = kernels[index];
    const Kernel* last = all.empty() ? nullptr : &kernels[all.back().back()];
    if (!last || kernel.anchor == kNoNode || last->root != kernel.root ||
        last->anchor != kernel.anchor)
      all.emplace_back();
    all.back().push_back(index);
  }
  return all;
}

std::vector<std::vector<int>> in_fewest_levels(const std::vector<std::vector<int>>& levels,
                                               const std::vector<Kernel>& kernels) {
  // For each buffer, the first level in which it may be read, and written.
  std::map<BufferId, size_t> readable_from;
  std::map<BufferId, size_t> writable_from;
  std::vector<std::vector<int>> fewest;
  for (const std::vector<int>& choices : with_choices_together(levels, kernels)) {
    std::vector<BufferId> reads;
    std::vector<BufferId> writes;
    for (const int index : choices) {
      reads = joined(reads, kernels[index].reads());
      writes = joined(writes, kernels[index].writes());
    }
    size_t level = 0;
    for (const BufferId id : reads) level = std::max(level, readable_from[id]);
    for (const BufferId id : writes) level = std::max(level, writable_from[id]);
    for (const BufferId id : writes) readable_from[id] = level + 1;
    for (const BufferId id : joined(reads, writes))
      writable_from[id] = std::max(writable_from[id], level + 1);
    if (level == fewest.size()) fewest.emplace_back();
    fewest[level].insert(fewest[level].end(), choices.begin(), choices.end());
  }
  return fewest;
}

// A product's workgroups fill the cores, and would have to wait for those of small kernels.
void put_products_first(std::vector<int>& level, std::vector<Kernel>& kernels) {
  const auto others = std::ranges::stable_partition(
      level, [&](int index) { return kernels[index].anchor != kNoNode; });
  for (const int index : others)
    kernels[index].is_beside_product = kernels[level[0]].norm() != nullptr;
}

}  // namespace

void order_kernels(Schedule& schedule) {
  for (Stage& stage : schedule.stages) {
    stage.levels = in_fewest_levels(stage.levels, schedule.kernels);
    for (std::vector<int>& level : stage.levels) put_products_first(level, schedule.kernels);
  }
}

}  // namespace pumice
