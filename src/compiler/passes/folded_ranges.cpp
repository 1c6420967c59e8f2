#include "compiler/passes/folded_ranges.h"

#include "backends/cpu/evaluate.h"
#include "ir/value.h"

namespace pumice::passes {

FoldedRanges::FoldedRanges(const Graph& graph) : graph_(graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.normalizes() &&
        (node.multiplies_halves ? graph.half_dtype : node.type.dtype) == DType::Float16)
      operands_[graph.base_of(node.inputs[1])] = node.inputs[1];
  }
}

bool FoldedRanges::fit_half(NodeId id, const Array& value) const {
  constexpr double kLeastNormalHalf = 0x1p-14;
  if (!contains(id)) return true;
  const NodeId operand = operands_.at(id);
  const Shape& shape = graph_[operand].type.shape;
  Graph graph;
  const Value weights =
      view(constant(graph, value), shape, {.source = graph_.view_of_base(operand)});
  const Value sizes = abs(cast(transpose(weights, 0, 1), DType::Float32));
  const Value mean = reduce(ReduceOp::Sum, sizes, {1}) / static_cast<double>(shape[0].offset());
  // One weight that overflows a float32 model shows when it is rounded.
  const Value fits = equals(mean, 0) | ((mean >= kLeastNormalHalf) & (mean <= kLargestHalf));
  const Value all = reduce(ReduceOp::Min, cast(fits, DType::Float32), {0});
  return *cpu::evaluate_constant(graph, all.id).as<float>() != 0;
}

}  // namespace pumice::passes
