#include "compiler/passes/rewrite.h"

#include <algorithm>

namespace pumice::passes {

Value Site::unchanged() const {
  std::vector<NodeId> ids;
  for (const Value input : inputs) ids.push_back(input.id);
  return {&graph, graph.add(node.primitive, node.type, ids)};
}

Graph rewrite(const Graph& old, const std::function<Value(const Site&)>& rule) {
  Graph graph;
  graph.requirements = old.requirements;
  graph.premises = old.premises;
  graph.first_measured_symbol = old.first_measured_symbol;
  graph.measured_sizes = old.measured_sizes;
  std::vector<bool> keep = old.live();
  // An unread view of a kept value costs nothing, and may be all that is left of a lowered node.
  std::vector<bool> is_descendant(old.size());
  for (const NodeId id : old.descendants) {
    if (id != kNoNode) is_descendant[id] = true;
  }
  std::vector<NodeId> renamed(old.size(), kNoNode);
  for (NodeId id = 0; id < old.size(); ++id) {
    const Node& node = old[id];
    if (is_descendant[id] && node.is<prim::View>() && keep[node.inputs[0]]) keep[id] = true;
    if (!keep[id] && !node.is<prim::Input, prim::State>()) continue;
    Values inputs;
    for (const NodeId input : node.inputs) inputs.push_back({&graph, renamed[input]});
    graph.current_origin = node.origin;
    renamed[id] = rule({id, node, inputs, graph}).id;
    const size_t next = graph.measured.size();
    if (next < old.measured.size() && old.measured[next] == id)
      graph.measured.push_back(renamed[id]);
  }
  for (const NodeId id : old.outputs) graph.outputs.push_back(renamed[id]);
  for (Assertion assertion : old.assertions) {
    assertion.holds = renamed[assertion.holds];
    graph.assertions.push_back(std::move(assertion));
  }
  for (StateSlot state : old.states) {
    state.next = renamed[state.next];
    graph.states.push_back(state);
  }
  for (const NodeId id : old.descendants) {
    graph.descendants.push_back(id == kNoNode ? kNoNode : renamed[id]);
  }
  return graph;
}

Value copy_constant(const Graph& old, NodeId id, Graph& graph, std::map<NodeId, NodeId>& copies) {
  if (!copies.contains(id)) {
    std::vector<NodeId> inputs;
    for (const NodeId input : old[id].inputs)
      inputs.push_back(copy_constant(old, input, graph, copies).id);
    copies[id] = graph.add(old[id].primitive, old[id].type, inputs);
  }
  return {&graph, copies[id]};
}

std::optional<Value> constant_along(Value x, int axis) {
  const NodeId base = x.graph->base_of(x.id);
  if (!(*x.graph)[base].is_constant || (*x.graph)[base].is<prim::Iota>()) return std::nullopt;
  const IndexMap map = x.graph->view_of_base(x.id);
  const auto is_fixed = [&](const Expr& coordinate) {
    return (coordinate.indices() & ~(uint64_t{1} << axis)) == 0 && !coordinate.uses_symbols();
  };
  if (map.valid != 1 || !x.shape(axis).is_constant() ||
      !std::ranges::all_of(map.coordinates, is_fixed)) {
    return std::nullopt;
  }
  Coordinates position(x.rank());
  position[axis] = Expr::index(0, x.shape(axis));
  return reindex({x.graph, base}, {x.shape(axis)}, at(map.coordinates, position));
}

Value without_repeats(Value x) {
  const Graph& graph = *x.graph;
  const IndexMap map = graph.view_of_base(x.id);
  uint64_t used = 0;
  for (const Expr& at : map.coordinates) used |= at.indices();
  const auto* literal = graph[graph.base_of(x.id)].as<prim::Literal>();
  if (map.valid != 1) return x;
  if (literal) return full(*x.graph, Shape(x.rank(), 1), literal->value, x.dtype());
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((used >> axis & 1) == 0) shape[axis] = 1;
  }
  return shape == x.shape() ? x : reindex({x.graph, graph.base_of(x.id)}, shape, map.coordinates);
}

}  // namespace pumice::passes
