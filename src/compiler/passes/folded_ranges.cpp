#include "compiler/passes/folded_ranges.h"

#include <cmath>

#include "backends/cpu/blocks.h"

namespace pumice::passes {

std::set<NodeId> find_folded_weights(const Graph& graph) {
  std::set<NodeId> weights;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].normalizes()) weights.insert(graph.base_of(graph[id].inputs[1]));
  }
  return weights;
}

bool suit_halves(const Array& weights) {
  constexpr double kLeastNormalHalf = 0x1p-14;
  const Array floats = cpu::dense(weights, DType::Float32);
  double total = 0;
  for (const float weight : std::span(floats.as<float>(), floats.size())) {
    if (!(std::abs(weight) <= kLargestHalf)) return false;
    total += std::abs(weight);
  }
  return total >= kLeastNormalHalf * static_cast<double>(floats.size());
}

}  // namespace pumice::passes
