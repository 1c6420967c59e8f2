#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

bool is_cache(Value x) {
  const Graph& graph = *x.graph;
  NodeId id = graph.base_of(x.id);
  while (graph[id].is<prim::Scatter>() || graph[id].is(MapOp::Cast))
    id = graph.base_of(graph[id].inputs[0]);
  return graph[id].is<prim::State>();
}

// For each query, one more than the position of the last key that its mask leaves any weight.
Value reach_of(Value bias, DType dtype) {
  // Large scores make up for a mask of -1e9. This one takes scores at the end of their dtype's
  // range.
  const double negligible = dtype == DType::Float16 ? 60000 : 3e38;
  const int last = bias.rank() - 1;
  Shape shape = without_repeats(bias).shape();
  shape.back() = bias.shape(last);
  const Value rows = cast(broadcast_to(without_repeats(bias), shape), DType::Float32);
  const Value is_masked = rows < reduce(ReduceOp::Max, rows, {last}) - negligible;
  const Value counts = iota(*bias.graph, shape, axes_of(shape).back() + 1, DType::Int32);
  const Value reach =
      reduce(ReduceOp::Max, where(is_masked, full_like(counts, {}), counts), {last});
  return broadcast_to(reach, joined(part(bias.shape(), 0, last), Shape{1}));
}

}  // namespace

Graph bound_attention(const Graph& graph) {
  return rewrite(graph, [](const Site& site) {
    const Values& in = site.inputs;
    const auto* attention = site.node.as<prim::Attention>();
    if (!attention || !site.on_gpu() || !attention->has_bias || !is_cache(in[1]))
      return site.unchanged();
    prim::Attention bounded = *attention;
    bounded.has_reach = true;
    const Value reach = reach_of(in[prim::Attention::kFactors], site.node.type.dtype);
    return add_node(bounded, site.node.type, joined(in, Values{reach}));
  });
}

}  // namespace pumice::passes
