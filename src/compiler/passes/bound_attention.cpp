#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

bool is_cache(Value x) {
  const Graph& graph = *x.graph;
  NodeId id = graph.base_of(x.id);
  while (graph[id].is<prim::Scatter>() || graph[id].is(MapOp::Cast) || graph.picks_matrices(id))
    id = graph.base_of(graph[id].inputs[0]);
  return graph[id].is<prim::State>();
}

// A mask that several heads share costs little to look through beforehand.
bool has_long_shared_mask(Value bias) {
  constexpr int64_t kLong = 1024;
  const Expr& keys = bias.shape(-1);
  return (keys.hint() >= kLong || keys.max() >= 2 * kLong) &&
         2 * without_repeats(bias).type().size().hint() <= bias.type().size().hint();
}

// For each query, how far from either end its mask leaves a key any weight.
Values reach_of(Value bias, DType dtype) {
  // Large scores make up for a mask of -1e9. This one takes scores at the end of their dtype's
  // range.
  const double negligible = dtype == DType::Float16 ? 60000 : 3e38;
  const int last = bias.rank() - 1;
  Shape shape = without_repeats(bias).shape();
  shape.back() = bias.shape(last);
  const Value rows = cast(broadcast_to(without_repeats(bias), shape), DType::Float32);
  const Value least = reduce(ReduceOp::Max, rows, {last}) - negligible;
  // One reduction finds both.
  const Expr& keys = shape.back();
  const Shape both = joined(part(shape, 0, last), Shape{2, keys});
  const Coordinates axes = axes_of(both);
  const Expr& key = axes.back();
  const Value counts = iota(*bias.graph, both,
                            axes[last] * (key + 1) + (1 - axes[last]) * (keys - key), DType::Int32);
  const Value is_masked = broadcast_to(unsqueeze(rows, last), both) < unsqueeze(least, last);
  const Value ends =
      reduce(ReduceOp::Max, where(is_masked, full_like(counts, {}), counts), {last + 1});
  const Shape each = joined(part(bias.shape(), 0, last), Shape{1});
  return {broadcast_to(select(ends, last, 0), each), broadcast_to(select(ends, last, 1), each)};
}

}  // namespace

Graph bound_attention(const Graph& graph) {
  return rewrite(graph, [](const Site& site) {
    const Values& in = site.inputs;
    const auto* attention = site.node.as<prim::Attention>();
    if (!attention || !site.node.computes() || !attention->has_bias ||
        !(is_cache(in[1]) || has_long_shared_mask(in[prim::Attention::kFactors])))
      return site.unchanged();
    prim::Attention bounded = *attention;
    bounded.has_reach = true;
    const Values reach = reach_of(in[prim::Attention::kFactors], site.node.type.dtype);
    return add_node(bounded, site.node.type, joined(in, reach));
  });
}

}  // namespace pumice::passes
