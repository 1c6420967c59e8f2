#include "compiler/schedule/assign_buffers.h"

namespace pumice {

TensorType stored_type_of(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return {node.stored_as_half ? graph.half_dtype : node.type.dtype, node.type.shape};
}

BufferId BufferAssignment::add(TensorType type, Arena arena, NodeId node) {
  schedule_.buffers.push_back({std::move(type), arena, node});
  return static_cast<BufferId>(schedule_.buffers.size()) - 1;
}

BufferId BufferAssignment::add_for(NodeId id, Arena arena) {
  return add(stored_type_of(graph_, id), arena, id);
}

BufferId BufferAssignment::add_state(NodeId id) {
  const BufferId buffer = add_for(id, Arena::State);
  assign(id, buffer);
  return states_[graph_[id].as<prim::State>()->position] = buffer;
}

// The copy of `original` that products read, if its node has one.
std::optional<BufferId> BufferAssignment::add_half_copy(BufferId original) {
  const Buffer buffer = schedule_.buffers[original];
  if (!graph_[buffer.node].has_half_copy) return std::nullopt;
  const BufferId copy = add({graph_.half_dtype, buffer.type.shape}, buffer.arena, buffer.node);
  return schedule_.buffers[original].half_copy = copy;
}

Destination BufferAssignment::add_export(NodeId root, NodeId target) {
  IndexMap place{axes_of(graph_[target].type.shape)};
  for (NodeId id = target; id != root; id = graph_[id].inputs[0]) {
    place = place.after(graph_[id].as<prim::View>()->inverse.value());
  }
  const BufferId buffer = add(graph_[target].type, Arena::Activations, target);
  schedule_.stages[partition_.stages[root]].downloads.push_back(buffer);
  return {buffer, place.coordinates};
}

Destinations BufferAssignment::add_results(const Group& group) {
  const NodeId root = group.root;
  const std::set<NodeId> exports = partition_.exports_of(root);
  Destinations destinations;
  for (const NodeId target : exports) destinations.push_back(add_export(root, target));
  const Coordinates axes = axes_of(graph_[root].type.shape);
  std::optional<BufferId> own;
  if (exports.contains(root) && !graph_[root].stored_as_half) {
    own = destinations[0].buffer;  // The root comes before its views.
  } else if (fusion_.readers.contains(root)) {
    own = add_for(root);
    destinations.push_back({*own, axes, true});
  }
  if (own) {
    assign(root, *own);
    if (const auto copy = add_half_copy(*own)) destinations.push_back({*copy, axes, true});
  }
  for (const auto& [id, position] : group.byproducts) {
    const BufferId buffer = add_for(id);
    assign(id, buffer);
    destinations.push_back({.buffer = buffer, .position = position, .byproduct = id});
    if (const auto copy = add_half_copy(buffer))
      destinations.push_back({.buffer = *copy, .position = position, .byproduct = id});
  }
  return destinations;
}

void BufferAssignment::assign(NodeId id, BufferId buffer) {
  buffers_[id] = buffer;
  latest_values_[buffer] = id;
}

std::optional<BufferId> BufferAssignment::find(NodeId id) const {
  const auto found = buffers_.find(id);
  return found == buffers_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<BufferId> BufferAssignment::to_read(NodeId id) {
  if (buffers_.contains(id) || !fusion_.readers.contains(id)) return find(id);
  const bool is_weight = graph_[id].is_constant;
  const BufferId buffer = add_for(id, is_weight ? Arena::Weights : Arena::Activations);
  assign(id, buffer);
  if (is_weight)
    add_half_copy(buffer);
  else
    schedule_.stages[partition_.stages[id]].uploads.push_back(buffer);
  return buffer;
}

}  // namespace pumice
