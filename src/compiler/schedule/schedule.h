#pragma once

#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "compiler/schedule/layout.h"

namespace pumice {

/// Work on the CPU, then one partition of work on the GPU.
struct Stage {
  std::vector<NodeId> cpu_results;
  /// Row-major buffers that cross, each with the value of its node.
  std::vector<BufferId> uploads;
  std::vector<BufferId> downloads;
  /// In levels: the kernels of one level do not depend on each other.
  std::vector<std::vector<int>> levels;
  /// Kernels write state in place. To take that back, these states are copied aside before the
  /// stage, and those that it changes only in part have logs.
  std::vector<BufferId> saved_states;
  std::vector<UndoLog> undo_logs;
  /// By which workgroups tell which is the last. They are cleared before the stage.
  std::optional<BufferId> counters;
};

/// Everything about a run that does not depend on the sizes of a call.
struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Stage> stages;
  /// The size of each allocation. Those of a Layout come first, and are 0 unless they are used.
  std::vector<int64_t> weight_allocations;
  std::vector<int64_t> state_allocations;
  /// For each of the state's allocations, the bytes from its start that may be copied aside.
  std::vector<int64_t> saved_state_bytes;
  int64_t fault_bytes = 0;
  /// Whether it was made for a Layout that has any allocation.
  bool uses_layout = false;

  /// The kernels that run at `sizes`.
  std::vector<int> running_order(const Sizes& sizes) const;
};

/// The plainer plans that ops are given after their kernels were rejected.
struct Restrictions {
  std::set<int> base_tier_ops;
  std::set<int> unfused_ops;
  std::map<int, std::string> reasons;
};

/// Throws KernelsRejected.
Schedule make_schedule(const Graph& graph, const DeviceProfile& profile,
                       const Restrictions& restrictions, const Layout& placed);

inline int64_t total_of(const std::vector<int64_t>& bytes) {
  return std::reduce(bytes.begin(), bytes.end());
}

/// Its buffers, and its stages with the kernels in each.
std::string to_string(const Schedule& schedule);

/// Buffers start at multiples of this and are padded to it.
int64_t buffer_alignment(const DeviceProfile& profile);

}  // namespace pumice
