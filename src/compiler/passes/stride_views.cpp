// The CPU reads a view where it lies only if it is a matter of strides, and copies any other.
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// `x` in `shape`, as one view of strides, if `place` makes it so.
std::optional<Value> as_strided(Value x, const Shape& shape, const IndexMap& place) {
  const Value base{x.graph, x.graph->base_of(x.id)};
  const IndexMap map = x.graph->view_of_base(x.id).after(place);
  return map.is_strided() ? std::optional(reindex(base, shape, map.coordinates)) : std::nullopt;
}

// [..., heads, L, D] as [..., heads / run, run, L, D].
std::pair<Shape, IndexMap> in_runs_of_heads(Shape shape, int64_t run) {
  const auto axis = std::ssize(shape) - 3;
  shape[axis] = shape[axis] / run;
  shape.insert(shape.begin() + axis + 1, run);
  Coordinates place = axes_of(shape);
  place[axis] = place[axis] * run + place[axis + 1];
  place.erase(place.begin() + axis + 1);
  return {shape, {place}};
}

// Where runs of heads share their keys and values, the runs get an axis, with a stride of 0.
Value sharing_keys(const Site& site) {
  const Values& in = site.inputs;
  if (in[0].rank() < 3 || in[0].rank() == kMaxRank || !in[0].shape(-3).is_constant() ||
      site.graph.view_of_base(in[1].id).is_strided())
    return site.unchanged();
  constexpr int64_t kLongestRun = 256;
  const int64_t heads = in[0].shape(-3).offset();
  for (int64_t run = 2; run <= std::min(heads, kLongestRun); ++run) {
    if (heads % run != 0) continue;
    Values inputs;
    for (const Value input : in) {
      const auto [shape, place] = in_runs_of_heads(input.shape(), run);
      const std::optional<Value> strided = as_strided(input, shape, place);
      if (!strided && inputs.size() == 1) break;
      inputs.push_back(strided ? *strided : reshape(input, shape));
    }
    if (inputs.size() < in.size()) continue;
    const TensorType& type = site.node.type;
    return reshape(add_node(site.node.primitive,
                            {type.dtype, in_runs_of_heads(type.shape, run).first}, inputs),
                   type.shape);
  }
  return site.unchanged();
}

}  // namespace

Graph stride_views(const Graph& graph) {
  return rewrite(graph, [](const Site& site) {
    if (site.node.is<prim::Attention>()) return sharing_keys(site);
    const auto* view = site.node.as<prim::View>();
    if (!view || !site.inputs[0].node().is<prim::View>() || !site.node.measures.empty())
      return site.unchanged();
    const auto strided = as_strided(site.inputs[0], site.node.type.shape, view->source);
    return strided ? *strided : site.unchanged();
  });
}

}  // namespace pumice::passes
