#pragma once

#include <map>
#include <set>
#include <vector>

#include "kernels/kernel.h"

namespace pumice {

/// The elements of a state that a scatter overwrites, kept until the call is known to be good.
struct UndoLog {
  int kernel;  // which fills it
  BufferId state;
  BufferId values;
  BufferId positions;  // int32 offsets into the state
};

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
};

/// Everything about a run that does not depend on the sizes of a call.
struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Stage> stages;
  std::vector<int64_t> weight_allocations;  // their sizes
  int64_t state_bytes = 0;
  int64_t saved_state_bytes = 0;  // Each is saved at its own offset.
  int64_t fault_bytes = 0;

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
                       const Restrictions& restrictions);

/// Buffers start at multiples of this and are padded to it.
int64_t buffer_alignment(const DeviceProfile& profile);

}  // namespace pumice
