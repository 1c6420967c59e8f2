#include <algorithm>

#include "ir/graph.h"

namespace pumice {
namespace {

// Sizes that differ as expressions may be tied by a requirement, so dynamic ones are compared at
// the example's values.
bool agree(const Expr& a, const Expr& b) { return a.hint() == b.hint(); }

const char* fault_in(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (std::ranges::any_of(node.inputs, [&](NodeId input) { return input < 0 || input >= id; })) {
    return "an input does not come before it";
  }
  const auto input = [&](int position) -> const TensorType& {
    return graph[node.inputs.at(position)].type;
  };
  const auto has_own_shape = [&](NodeId other) {
    return std::ranges::equal(graph[other].type.shape, node.type.shape, agree);
  };
  if (node.is<prim::Map>() && !std::ranges::all_of(node.inputs, has_own_shape)) {
    return "its inputs differ in shape";
  }
  if (node.is<prim::Map>() && node.inputs.size() >= 2 &&
      graph[node.inputs.back()].type.dtype != graph[node.inputs.end()[-2]].type.dtype) {
    return "its inputs differ in dtype";
  }
  if (const auto* view = node.as<prim::View>()) {
    if (std::ssize(view->source.coordinates) != input(0).rank()) return "it has the wrong rank";
    if (view->inverse && std::ssize(view->inverse->coordinates) != node.type.rank()) {
      return "its inverse has the wrong rank";
    }
  }
  if (node.is<prim::Gather>() &&
      !std::all_of(node.inputs.begin() + 1, node.inputs.end(), has_own_shape)) {
    return "its indices differ in shape";
  }
  if (node.is<prim::Matmul>() && (input(0).rank() != input(1).rank() ||
                                  !agree(input(0).shape.back(), input(1).shape.end()[-2]))) {
    return "its operands do not match";
  }
  if (!node.is<prim::Map, prim::Sort, prim::Loop, prim::Missing>() && !node.inputs.empty() &&
      input(0).dtype != node.type.dtype) {
    return "it changes dtype";
  }
  return nullptr;
}

}  // namespace

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const char* fault = fault_in(graph, id)) {
      fail("internal error: node {} ({} giving {}) is invalid: {}", id,
           name_of(graph[id].primitive), to_string(graph[id].type), fault);
    }
  }
}

}  // namespace pumice
