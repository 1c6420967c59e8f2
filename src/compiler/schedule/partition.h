// Cuts a graph into stages, each of work on the CPU and then on the GPU, and finds what crosses.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "ir/graph.h"

namespace pumice {

struct Partition {
  /// The stage of each node.
  std::vector<int> stages;
  int last_gpu_stage = 0;
  /// For each stage, what the CPU computes in it for the GPU, for a later stage or for the caller.
  std::vector<std::vector<NodeId>> cpu_results;
  /// For a value on the GPU, it or the views of it that the host reads.
  std::map<NodeId, std::set<NodeId>> exports;
  /// The nodes that write a state on the GPU, each with that state's position.
  std::map<NodeId, int> state_writers;

  std::set<NodeId> exports_of(NodeId root) const;
  /// Kernels are built in the order of this, for their roots.
  std::pair<int, NodeId> order_of(NodeId root) const { return {stages[root], root}; }
};

/// Whether the GPU computes the node, or keeps it as state.
bool lives_on_gpu(const Graph& graph, NodeId id);

/// Each node runs as early as it can, which gives the fewest stages.
Partition partition_graph(const Graph& graph);

}  // namespace pumice
