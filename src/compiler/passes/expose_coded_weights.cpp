#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// x (W diag(s))^T is (x s) W^T, and a lookup scales the rows that it has found.
Value with_factors_moved(const Site& site, int position, const CodedWeights& coded) {
  Values inputs = site.inputs;
  inputs[position] = coded.weights;
  if (!coded.factors) return add_node(site.node.primitive, site.node.type, inputs);
  const auto* lookup = site.node.as<prim::Gather>();
  const std::optional<Value> factors =
      constant_along(*coded.factors, coded.weights.rank() - (lookup ? 1 : 2));
  if (!factors || (lookup && !lookup->source.coordinates.back())) return site.unchanged();
  const Value scales = cast(*factors, site.node.type.dtype);
  if (lookup) {
    return add_node(*lookup, site.node.type, inputs) *
           reindex(scales, site.node.type.shape, {*lookup->source.coordinates.back()});
  }
  inputs[0] = inputs[0] * scales;
  return add_node(site.node.primitive, site.node.type, inputs);
}

}  // namespace

bool may_have_coded_weights(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const DType dtype = graph[id].type.dtype;
    if (graph[id].is<prim::Decode>() || dtype == DType::Int8 || dtype == DType::UInt8) return true;
  }
  return false;
}

Graph expose_coded_weights(const Graph& graph) {
  return rewrite(graph, [&](const Site& site) {
    const std::optional<int> position = weights_position(graph, site.node);
    if (!position) return site.unchanged();
    const Value weights = site.inputs[*position];
    if (const auto coded = find_decoded(weights))
      return with_factors_moved(site, *position, *coded);
    const std::optional<Value> rows = find_dequantized(depth_last(site.node, weights));
    return rows ? with_factors_moved(site, *position, {depth_last(site.node, *rows)})
                : site.unchanged();
  });
}

}  // namespace pumice::passes
