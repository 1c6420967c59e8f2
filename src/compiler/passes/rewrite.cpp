#include "compiler/passes/rewrite.h"

#include <algorithm>

#include "compiler/passes/half_precision.h"

namespace pumice::passes {

Value Site::unchanged() const {
  std::vector<NodeId> ids;
  for (const Value input : inputs) ids.push_back(input.id);
  return {&graph, graph.add(node.primitive, node.type, ids)};
}

Graph rewrite(const Graph& old, const std::function<Value(const Site&)>& rule) {
  Graph graph;
  graph.requirements = old.requirements;
  graph.first_measured_symbol = old.first_measured_symbol;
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

namespace {

// Outer products become plain sums, which decode nothing. So their weights are rounded at load.
Graph quantize_outer_products(Graph graph, Settings settings) {
  std::set<int> ops;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<prim::Matmul>() && node.origin.unit == Unit::Gpu && settings.quantizes(node) &&
        graph[node.inputs[0]].type.shape.back() == 1)
      ops.insert(node.origin.ops.begin(), node.origin.ops.end());
  }
  if (ops.empty()) return graph;
  settings.quantized_ops = std::move(ops);
  return quantize_weights(graph, settings, false);
}

}  // namespace

Graph optimize(Graph graph, const DeviceProfile& profile, Settings settings) {
  std::set<int> convolutions;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::vector<int>& ops = graph[id].origin.ops;
    if (graph[id].is<prim::Convolution>()) convolutions.insert(ops.begin(), ops.end());
  }
  if (settings.half_precision) settings.float32_ops.merge(find_exact_products(graph));
  graph = share_duplicates(quantize_outer_products(std::move(graph), settings));
  graph = recognize_attention(graph);
  graph = sink_views(graph);
  graph = fold_batch_norms(graph, settings);
  graph = merge_siblings(graph, settings);
  graph = expand_convolutions(graph);
  graph = split_large_weights(graph, profile, settings);
  graph = expand_products(graph, profile);
  graph = split_deep_products(graph, settings);
  graph = bound_attention(graph);
  graph = sink_views(graph);
  graph = split_depth(graph, profile, settings);
  graph = pack_weights(graph, profile, settings);
  graph = share_duplicates(graph);
  if (!settings.quantized_ops.empty()) graph = quantize_weights(graph, settings, true);
  place_state(graph);
  if (settings.half_precision) choose_half_storage(graph, profile, settings, convolutions);
  verify(graph);
  return graph;
}

}  // namespace pumice::passes
