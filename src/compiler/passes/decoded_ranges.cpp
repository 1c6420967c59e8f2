#include "compiler/passes/decoded_ranges.h"

#include "compiler/passes/half_precision.h"
#include "ir/decode.h"

namespace pumice::passes {
namespace {

// A group's weights lie between those of its least code and its greatest. Decoding in halves may
// pass through a step more.
bool reaches_beyond_half(const WeightFormat& format, const std::vector<Array>& scales) {
  Graph graph;
  Values planes;
  for (const Array& plane : scales) planes.push_back(constant(graph, plane));
  const auto [step, base] = format.packing->lines(format, planes);
  const Value reach = maximum(abs(base), abs(base + step * format.largest_code())) + abs(step);
  const Value most = reduce(ReduceOp::Max, reach, axis_range(0, reach.rank()));
  return !(*cpu::evaluate_constant(graph, most.id).as<float>() <= kLargestHalf);
}

}  // namespace

DecodedRanges::DecodedRanges(const Graph& graph, const Settings& settings) : graph_(graph) {
  if (!settings.half_precision || settings.half_dtype != DType::Float16) return;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<prim::Decode>() && node.computes() && graph[node.inputs.back()].is_constant)
      decodes_.emplace(graph.base_of(node.inputs.back()), &node);
  }
}

bool DecodedRanges::fit_half(NodeId id, const Array& value, cpu::LoadCache& cache) const {
  for (auto [at, end] = decodes_.equal_range(graph_.base_of(id)); at != end; ++at) {
    const std::vector<NodeId>& planes = at->second->inputs;
    const WeightFormat& format = at->second->as<prim::Decode>()->format;
    std::vector<Array> scales;
    for (const NodeId plane : std::span(planes).subspan(format.code_planes()))
      scales.push_back(plane == id ? value : cpu::evaluate_constant(graph_, plane, &cache));
    if (reaches_beyond_half(format, scales)) return false;
  }
  return true;
}

}  // namespace pumice::passes
