#pragma once

#include "compiler/schedule/assign_buffers.h"

namespace pumice {

/// A schedule whose kernels are being built, and what has been decided for it.
struct Draft {
  const Graph& graph;
  const Partition& partition;
  const Fusion& fusion;
  const DeviceProfile& profile;
  const std::set<int>& base_tier_ops;
  Schedule& schedule;
  BufferAssignment buffers{graph, partition, fusion, schedule};

  KernelBuilder builder_for(NodeId root);
  /// Puts it after the stage's other kernels. The states that it writes are copied aside before,
  /// but for those that are `logged`.
  void add_kernel(Kernel kernel, int stage, const std::set<BufferId>& logged = {});
  bool is_copied_aside(BufferId state) const;
};

}  // namespace pumice
