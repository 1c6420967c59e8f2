#pragma once

#include <map>

#include "backends/cpu/evaluate.h"
#include "compiler/passes/passes.h"

namespace pumice::passes {

/// Tells from their scales whether the weights that kernels decode are within half precision.
/// Kernels do not watch them, which would cost as much as decoding them.
class DecodedRanges {
 public:
  /// `graph` must outlive this.
  DecodedRanges(const Graph& graph, const Settings& settings);

  /// False if the constant `id`, which has `value`, holds the scales of a weight that is too large.
  bool fit_half(NodeId id, const Array& value, cpu::LoadCache& cache) const;

 private:
  const Graph& graph_;
  std::multimap<NodeId, const Node*> decodes_;  // by the base of their last plane
};

}  // namespace pumice::passes
