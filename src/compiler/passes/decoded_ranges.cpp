#include "compiler/passes/decoded_ranges.h"

#include "backends/cpu/evaluate.h"
#include "compiler/passes/half_precision.h"
#include "ir/decode.h"

namespace pumice::passes {
namespace {

// A group's weights lie between those of its least code and its greatest.
bool reaches_beyond_half(const WeightFormat& format, const Array& scales) {
  Graph graph;
  const auto [step, base] = format.packing->lines(format, constant(graph, scales));
  const Value first = cast(base, DType::Float32);
  const Value last = first + cast(step, DType::Float32) * format.largest_code();
  const Value is_beyond = (abs(first) > kLargestHalf) | (abs(last) > kLargestHalf);
  const Value any = reduce(ReduceOp::Max, is_beyond, axis_range(0, is_beyond.rank()));
  return *cpu::evaluate_constant(graph, any.id).as<uint8_t>() != 0;
}

}  // namespace

DecodedRanges::DecodedRanges(const Graph& graph, const Settings& settings) : graph_(graph) {
  if (!settings.half_precision || settings.half_dtype != DType::Float16) return;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<prim::Decode>() && node.computes() && graph[node.inputs[1]].is_constant)
      decodes_.emplace(graph.base_of(node.inputs[1]), &node);
  }
}

bool DecodedRanges::fit_half(NodeId id, const Array& value) const {
  cpu::Values known{{id, value}};
  for (auto [at, end] = decodes_.equal_range(graph_.base_of(id)); at != end; ++at) {
    const Node& node = *at->second;
    const NodeId scales = node.inputs[1];
    cpu::evaluate(graph_, {&scales, 1}, {}, known);
    if (reaches_beyond_half(node.as<prim::Decode>()->format, known.at(scales))) return false;
  }
  return true;
}

}  // namespace pumice::passes
