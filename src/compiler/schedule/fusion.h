#pragma once

#include <map>
#include <set>
#include <vector>

#include "compiler/schedule/partition.h"
#include "device/profile.h"
#include "kernels/group.h"

namespace pumice {

struct Fusion {
  std::map<NodeId, Group> groups;  // by root
  /// For each value that kernels read from memory, the roots of those kernels.
  std::map<NodeId, std::set<NodeId>> readers;
  /// The norms that their readers can repeat, each with the condition under which they do.
  std::map<NodeId, Expr> absorbed_norms;
  /// The scatters that a product's epilogue makes.
  std::set<NodeId> absorbed_scatters;
};

/// Decides which values are stored. A value is inlined where that computes it no more often than
/// storing it would. What the host reads is stored, as are state and the results of `unfused_ops`.
Fusion fuse(const Graph& graph, const Partition& partition, const Limits& limits,
            const std::set<int>& unfused_ops);

}  // namespace pumice
