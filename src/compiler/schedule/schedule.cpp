#include "compiler/schedule/schedule.h"

#include <algorithm>

#include "compiler/schedule/bindings.h"
#include "compiler/schedule/build_kernels.h"
#include "compiler/schedule/join_sequels.h"
#include "compiler/schedule/order_kernels.h"
#include "compiler/schedule/place_buffers.h"

namespace pumice {

std::vector<int> Schedule::running_order(const Sizes& sizes) const {
  std::vector<int> order;
  for (const Stage& stage : stages) {
    for (const std::vector<int>& level : stage.levels)
      order.insert(order.end(), level.begin(), level.end());
  }
  std::erase_if(order, [&](int index) { return !kernels[index].runs_at(sizes); });
  return order;
}

int64_t buffer_alignment(const DeviceProfile& profile) {
  constexpr int64_t kCacheLine = 128;
  return std::max(profile.limits.binding_alignment, kCacheLine);
}

Schedule make_schedule(const Graph& graph, const DeviceProfile& profile,
                       const Restrictions& restrictions, const Layout& placed) {
  const Partition partition = partition_graph(graph);
  const Fusion fusion = fuse(graph, partition, profile.limits, restrictions.unfused_ops);
  Schedule schedule = build_kernels(graph, partition, fusion, profile, restrictions.base_tier_ops);
  join_sequels(schedule, profile, restrictions.unfused_ops);
  place_buffers(schedule, graph, profile, placed);
  bind_kernels(schedule, graph, profile);
  order_kernels(schedule);
  return schedule;
}

}  // namespace pumice
