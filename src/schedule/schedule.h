#pragma once

#include <map>
#include <set>
#include <vector>

#include "schedule/kernel.h"

namespace pumice {

enum class Arena : uint8_t { Weights, Activations, State };

/// A tensor in device memory.
struct Buffer {
  TensorType type;  // as stored
  Arena arena;
  NodeId node;
  /// Where weights and state lie. Weights may need several allocations.
  int allocation = 0;
  int64_t offset = 0;
};

/// Work on the CPU, then one partition of work on the GPU.
struct Stage {
  std::vector<NodeId> cpu_results;
  /// Row-major buffers that cross, each with the value of its node.
  std::vector<BufferId> uploads;
  std::vector<BufferId> downloads;
  /// In levels: the kernels of one level do not depend on each other.
  std::vector<std::vector<int>> levels;
};

/// Everything about a run that does not depend on the sizes of a call.
struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Stage> stages;
  std::vector<int64_t> weight_allocations;  // their sizes
  int64_t state_bytes = 0;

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
