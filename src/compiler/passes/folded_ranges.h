#pragma once

#include <map>

#include "ir/graph.h"

namespace pumice::passes {

/// Tells whether weights are still good halves once they hold the gains of a norm. Planning reads
/// no matrix, so that shows only at load.
class FoldedRanges {
 public:
  /// `graph` must outlive this.
  explicit FoldedRanges(const Graph& graph);

  bool contains(NodeId id) const { return operands_.contains(id); }
  /// False if the constant `id`, which has `value`, holds such weights, and one of them is too
  /// large or a column of them is subnormal on average.
  bool fit_half(NodeId id, const Array& value) const;

 private:
  const Graph& graph_;
  std::map<NodeId, NodeId> operands_;  // by their base
};

}  // namespace pumice::passes
