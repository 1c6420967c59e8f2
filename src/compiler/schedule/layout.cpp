#include "compiler/schedule/layout.h"

#include <algorithm>
#include <set>

namespace pumice {
namespace {

const StoredArray* stored_array_of(const Graph& graph, const Node& node) {
  if (const auto* state = node.as<prim::State>()) return &graph.states[state->position].initial;
  return node.is<prim::Constant>() ? &node.as<prim::Constant>()->array : nullptr;
}

Blob::Place first_place_of(const Graph& graph, NodeId id) {
  while (!graph[id].inputs.empty()) id = graph[id].inputs[0];
  const StoredArray* array = stored_array_of(graph, graph[id]);
  return array ? array->bytes.place() : Blob::Place();
}

// Whether two nodes are computed alike from the same stored arrays.
bool have_same_value(const Graph& first, NodeId first_id, const Graph& second, NodeId second_id) {
  std::set<std::pair<NodeId, NodeId>> seen;
  for (std::vector pending{std::pair{first_id, second_id}}; !pending.empty();) {
    const Node& a = first[pending.back().first];
    const Node& b = second[pending.back().second];
    pending.pop_back();
    const bool is_same = a.is<prim::State>() && b.is<prim::State>()
                             ? *stored_array_of(first, a) == *stored_array_of(second, b)
                             : a.primitive == b.primitive;
    if (!is_same || a.type != b.type || a.inputs.size() != b.inputs.size()) return false;
    for (size_t i = 0; i < a.inputs.size(); ++i) {
      if (seen.emplace(a.inputs[i], b.inputs[i]).second)
        pending.emplace_back(a.inputs[i], b.inputs[i]);
    }
  }
  return true;
}

}  // namespace

void Layout::add(const Graph& graph, const Buffer& buffer) {
  entries_.emplace(first_place_of(graph, buffer.node), std::pair{&graph, buffer});
}

const Buffer* Layout::find(const Graph& graph, const Buffer& wanted) const {
  for (auto [at, end] = entries_.equal_range(first_place_of(graph, wanted.node)); at != end; ++at) {
    const auto& [owner, buffer] = at->second;
    if (buffer.arena == wanted.arena && buffer.type == wanted.type &&
        have_same_value(*owner, buffer.node, graph, wanted.node))
      return &buffer;
  }
  return nullptr;
}

}  // namespace pumice
