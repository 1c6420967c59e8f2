#include <algorithm>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

constexpr int64_t kMostAtoms = 64;

bool is_bijection(const Node& node) {
  return node.is<prim::View>() && node.as<prim::View>()->is_bijection();
}

int64_t complexity_of(const prim::View& view) {
  int64_t total = 0;
  for (const Expr& at : joined(view.source.coordinates, view.inverse->coordinates)) {
    total += at.complexity();
  }
  return total;
}

// One view in place of two, so that chains do not grow. Views of constants stay apart, since the
// CPU copies each simple one faster than their composition.
Value compose(Value x, const Shape& shape, const prim::View& outer) {
  if (!is_bijection(x.node()) || x.node().is_constant) return view(x, shape, outer);
  const prim::View& inner = *x.node().as<prim::View>();
  if (inner.source == outer.inverse && shape == x.input(0).shape()) return x.input(0);
  const prim::View both{inner.source.after(outer.source), outer.inverse->after(*inner.inverse)};
  return complexity_of(both) > kMostAtoms ? view(x, shape, outer) : view(x.input(0), shape, both);
}

class Sinker {
 public:
  Value operator()(const Site& site) {
    if (is_bijection(site.node)) {
      return compose(site.inputs[0], site.node.type.shape, *site.node.as<prim::View>());
    }
    if (!site.node.is<prim::Map>() || !site.on_gpu()) return site.unchanged();

    const Value* lead = nullptr;
    for (const Value& input : site.inputs) {
      const Value base{input.graph, input.graph->base_of(input.id)};
      // A norm is one kernel only in the shape in which its rows are axes.
      if (base.type().size() != input.type().size() && follows_reduction(base))
        return site.unchanged();
      if (!base.node().computes() || (base.id != input.id && !is_bijection(input.node()))) continue;
      if (!lead || base.id > input.graph->base_of(lead->id)) lead = &input;
    }
    if (!lead || !is_bijection(lead->node())) return site.unchanged();

    const prim::View& forward = *lead->node().as<prim::View>();
    const Shape& shape = lead->input(0).shape();
    Values inputs;
    for (const Value input : site.inputs) {
      const auto* literal = input.node().as<prim::Literal>();
      inputs.push_back(literal ? full(site.graph, shape, literal->value, input.dtype())
                               : compose(input, shape, {*forward.inverse, forward.source}));
    }
    const Value result = add_node(site.node.primitive, {site.node.type.dtype, shape}, inputs);
    return view(result, site.node.type.shape, forward);
  }

 private:
  // Whether `x` is a reduction, or elementwise work on one at the same size.
  bool follows_reduction(Value x) {
    const Graph& graph = *x.graph;
    for (auto id = static_cast<NodeId>(reduced_.size()); id <= x.id; ++id) {
      const Node& node = graph[id];
      const auto continues = [&](NodeId input) {
        return reduced_[input] && graph[input].type.size() == node.type.size();
      };
      reduced_.push_back(node.is<prim::Reduce>() || (node.is<prim::Map, prim::View>() &&
                                                     std::ranges::any_of(node.inputs, continues)));
    }
    return reduced_[x.id];
  }

  std::vector<bool> reduced_;
};

}  // namespace

Graph sink_views(const Graph& graph) { return rewrite(graph, Sinker()); }

}  // namespace pumice::passes
