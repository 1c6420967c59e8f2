#include <algorithm>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// `x` times `scales` along its last axis. If it ends in the gain of a norm, that takes them at
// load.
Value scaled(Value x, Value scales) {
  const Node& node = x.node();
  const int last = x.rank() - 1;
  if (const auto* view = node.as<prim::View>();
      view && view->source.valid == 1 && x.input(0).rank() > 0) {
    const Coordinates& at = view->source.coordinates;
    const auto mixes = [&](const Expr& other) { return other.uses_index(last); };
    if (x.input(0).shape(-1) == x.shape(-1) && at.back() == axes_of(x.shape()).back() &&
        std::none_of(at.begin(), at.end() - 1, mixes))
      return add_node(*view, x.type(), {scaled(x.input(0), scales)});
  }
  const bool is_own_product =
      node.is(MapOp::Mul) && node.origin.unit == x.graph->current_origin.unit;
  for (int side = 0; is_own_product && side < 2; ++side) {
    const std::optional<Value> gain = constant_along(x.input(side), last);
    if (!gain) continue;
    x.graph->current_origin.include(node.origin);
    const Value both = cast(*gain, DType::Float32) * cast(scales, DType::Float32);
    return cast(cast(x.input(1 - side), DType::Float32) * both, x.dtype());
  }
  return x * cast(scales, x.dtype());
}

// x (W diag(s))^T is (x s) W^T, and a lookup scales the rows that it has found.
Value with_factors_moved(const Site& site, int position, const CodedWeights& coded) {
  Values inputs = site.inputs;
  inputs[position] = coded.weights;
  if (!coded.factors) return add_node(site.node.primitive, site.node.type, inputs);
  const auto* lookup = site.node.as<prim::Gather>();
  const std::optional<Value> factors =
      constant_along(*coded.factors, coded.weights.rank() - (lookup ? 1 : 2));
  if (!factors || (lookup && !lookup->source.coordinates.back())) return site.unchanged();
  if (lookup) {
    return add_node(*lookup, site.node.type, inputs) *
           reindex(cast(*factors, site.node.type.dtype), site.node.type.shape,
                   {*lookup->source.coordinates.back()});
  }
  inputs[0] = scaled(inputs[0], *factors);
  site.graph.current_origin = site.node.origin;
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
