#pragma once

#include <map>
#include <set>
#include <vector>

#include "kernels/group.h"

namespace pumice {

struct Fusion {
  std::map<NodeId, Group> groups;  // by root
  /// For each value that kernels read from memory, the roots of those kernels.
  std::map<NodeId, std::set<NodeId>> readers;
};

/// Decides which values are stored. A value is inlined where that computes it no more often than
/// storing it would. `required` must be stored; the results of `unfused_ops` are too. Kernels run
/// in the order of their roots' `stages`, then of their ids.
Fusion fuse(const Graph& graph, const std::set<NodeId>& required, const std::set<int>& unfused_ops,
            const std::vector<int>& stages);

}  // namespace pumice
