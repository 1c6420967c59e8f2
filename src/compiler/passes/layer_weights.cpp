#include "compiler/passes/layer_weights.h"

#include <algorithm>

#include "compiler/passes/affine.h"
#include "compiler/passes/coded_weights.h"
#include "compiler/passes/rewrite.h"
#include "ir/encode.h"

namespace pumice::passes {
namespace {

bool only_moves_floats(const Graph& graph, const Node& node) {
  return node.is<prim::View>() ||
         (node.is(MapOp::Cast) && is_floating(graph[node.inputs[0]].type.dtype));
}

// Whether the file has it in few bits already.
bool is_quantized(const Graph& graph, NodeId id) {
  for (;; id = graph[id].inputs[main_input(graph, graph[id])]) {
    const Node& node = graph[id];
    if (node.is<prim::Decode>() || node.type.dtype == DType::Int8 ||
        node.type.dtype == DType::UInt8)
      return true;
    if (!node.is<prim::Map, prim::View>()) return false;
  }
}

// The whole tensor under a reader's weights, if they are whole rows or columns of that.
std::optional<std::pair<NodeId, bool>> whole_source(const Graph& graph, NodeId weights, int depth) {
  const Shape& shape = graph[weights].type.shape;
  IndexMap map{axes_of(shape)};
  NodeId id = weights;
  for (; only_moves_floats(graph, graph[id]); id = graph[id].inputs[0]) {
    if (const auto* view = graph[id].as<prim::View>()) map = view->source.after(map);
  }
  const TensorType& type = graph[id].type;
  const auto uses_depth = [&](const Expr& at) { return at.uses_index(depth); };
  if (type.rank() < 2 || map.valid != 1 || std::ranges::count_if(map.coordinates, uses_depth) > 1)
    return std::nullopt;
  for (const int from_end : {1, 2}) {
    if (type.shape.end()[-from_end] == shape[depth] &&
        map.coordinates.end()[-from_end] == axes_of(shape)[depth])
      return std::pair{id, from_end == 2};
  }
  return std::nullopt;
}

std::optional<std::pair<NodeId, bool>> source_for(const Graph& graph, const Node& node,
                                                  const Settings& settings) {
  const std::optional<int> position = weights_position(graph, node);
  const auto is_among = [&](const std::set<int>& ops) {
    return std::ranges::any_of(node.origin.ops, [&](int op) { return ops.contains(op); });
  };
  if (!position) return std::nullopt;
  const NodeId weights = node.inputs[*position];
  const int rank = graph[weights].type.rank();
  const bool is_lookup = node.is<prim::Gather>();
  if (!is_among(rank > 2 && !is_lookup ? settings.stack_ops : settings.quantized_ops) ||
      is_quantized(graph, weights) || graph[graph.base_of(weights)].is<prim::Literal, prim::Iota>())
    return std::nullopt;
  const auto whole = whole_source(graph, weights, rank - (is_lookup ? 1 : 2));
  // Other constants of a batched product are more likely tables of positions than experts.
  if (rank > 2 && !node.is<prim::GroupedMatmul>() &&
      !(whole && graph[whole->first].is<prim::Constant>()))
    return std::nullopt;
  return whole.value_or(std::pair{weights, !is_lookup});
}

bool has_no_other_reader(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers,
                         NodeId id, const std::vector<NodeId>& readers) {
  return std::ranges::all_of(consumers[id], [&](NodeId reader) {
    if (reader == kNoNode) return false;
    const Node& node = graph[reader];
    if (only_moves_floats(graph, node))
      return has_no_other_reader(graph, consumers, reader, readers);
    return std::ranges::binary_search(readers, reader) &&
           (node.is<prim::Gather>() || node.inputs[0] != id);
  });
}

// The views and casts from `source` to `x`, done to `stand_in`.
Value in_place_of(const Graph& old, NodeId x, NodeId source, Value stand_in) {
  if (x == source) return stand_in;
  return add_node(old[x].primitive, old[x].type,
                  {in_place_of(old, old[x].inputs[0], source, stand_in)});
}

}  // namespace

std::vector<LayerWeight> find_layer_weights(const Graph& graph, const Settings& settings) {
  const auto consumers = graph.consumers();
  std::vector<LayerWeight> all;
  std::map<std::pair<NodeId, bool>, size_t> positions;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto source =
        consumers[id].empty() ? std::nullopt : source_for(graph, graph[id], settings);
    if (!source) continue;
    if (positions.try_emplace(*source, all.size()).second)
      all.push_back({source->first, source->second});
    all[positions.at(*source)].readers.push_back(id);
  }
  for (LayerWeight& weight : all) {
    weight.is_payload = graph[weight.source].is<prim::Constant>() &&
                        has_no_other_reader(graph, consumers, weight.source, weight.readers);
  }
  return all;
}

Graph quantize_weights(const Graph& graph, const Settings& settings) {
  Graph extended = graph;
  std::map<NodeId, std::pair<NodeId, NodeId>> stand_ins;  // by reader: the source, and its own
  for (const LayerWeight& weight : round_layer_weights(extended, settings)) {
    const Value own = restore_weights(weight.rounded, weight.column_scales, weight.is_transposed);
    for (const NodeId reader : weight.readers) stand_ins[reader] = {weight.source, own.id};
  }
  std::map<NodeId, NodeId> copies;
  return rewrite(graph, [&](const Site& site) {
    if (!stand_ins.contains(site.id)) return site.unchanged();
    const auto [source, stand_in] = stand_ins.at(site.id);
    const int position = weights_position(graph, site.node).value();
    Values inputs = site.inputs;
    inputs[position] = in_place_of(graph, site.node.inputs[position], source,
                                   copy_constant(extended, stand_in, site.graph, copies));
    return add_node(site.node.primitive, site.node.type, inputs);
  });
}

}  // namespace pumice::passes
