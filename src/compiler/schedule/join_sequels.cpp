#include "compiler/schedule/join_sequels.h"

#include <algorithm>

#include "kernels/products/sequel.h"

namespace pumice {
namespace {

// One core then reads all of the first operand, and runs all the rows for its columns.
bool pays(const Kernel& both, const DeviceProfile& profile) {
  const Sequel& sequel = both.sequel.value();
  const auto is_within = [&](const Expr& count, const char* cost) {
    return static_cast<double>(count.offset()) <= profile.costs.at(cost);
  };
  return is_within(both.rows * both.depth, "sequel.most_elements") &&
         is_within(sequel.rows / both.columns * sequel.columns, "sequel.most_terms");
}

bool has_tile(const Kernel& both, const DeviceProfile& profile) try {
  const Problem problem = problem_of(both, {});
  const Tile best = both.kind->tiles(problem, profile).at(0);
  return both.kind->footprint(problem, best, profile).registers <= profile.core.thread_registers;
} catch (const DoesNotFit&) {
  return false;
}

// How many kernels and transfers use each buffer.
std::vector<int> count_users(const Schedule& schedule) {
  std::vector<int> users(schedule.buffers.size());
  for (const Kernel& kernel : schedule.kernels) {
    for (const BufferId id : joined(kernel.reads(), kernel.writes())) ++users[id];
  }
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : joined(stage.uploads, stage.downloads)) ++users[id];
  }
  return users;
}

void drop_kernels(Schedule& schedule, const std::set<int>& dropped) {
  std::vector<Kernel> kept;
  std::vector<int> places;
  for (Kernel& kernel : schedule.kernels) {
    const bool is_kept = !dropped.contains(static_cast<int>(places.size()));
    places.push_back(is_kept ? static_cast<int>(kept.size()) : -1);
    if (is_kept) kept.push_back(std::move(kernel));
  }
  schedule.kernels = std::move(kept);
  for (Stage& stage : schedule.stages) {
    for (std::vector<int>& level : stage.levels) level[0] = places[level[0]];
    std::erase(stage.levels, std::vector{-1});
    for (UndoLog& log : stage.undo_logs) log.kernel = places[log.kernel];
  }
}

}  // namespace

void join_sequels(Schedule& schedule, const DeviceProfile& profile,
                  const std::set<int>& unfused_ops) {
  const std::vector<int> users = count_users(schedule);
  const auto may_join = [&](const Kernel& product, const Kernel& next) {
    const BufferId between = product.stores[0].buffer;
    const auto is_only_its_own = [&](const Store& store) {
      return schedule.buffers[store.buffer].arena == Arena::Activations &&
             !std::ranges::binary_search(product.reads(), store.buffer);
    };
    return users[between] == 2 && std::ranges::binary_search(next.reads(), between) &&
           is_only_its_own(product.stores[0]) &&
           std::ranges::all_of(next.stores, is_only_its_own) &&
           std::ranges::find_first_of(next.ops, unfused_ops) == next.ops.end() &&
           std::ranges::find_first_of(product.ops, unfused_ops) == product.ops.end();
  };
  std::set<int> dropped;
  for (const Stage& stage : schedule.stages) {
    for (size_t i = 1; i < stage.levels.size(); ++i) {
      Kernel& product = schedule.kernels[stage.levels[i - 1][0]];
      const Kernel& next = schedule.kernels[stage.levels[i][0]];
      if (product.stores.empty() || !may_join(product, next)) continue;
      std::optional<Kernel> both = templates::with_sequel(product, next, schedule.buffers);
      if (!both || !pays(*both, profile) || !has_tile(*both, profile)) continue;
      product = std::move(*both);
      dropped.insert(stage.levels[i][0]);
    }
  }
  drop_kernels(schedule, dropped);
}

}  // namespace pumice
