#include <algorithm>
#include <map>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace pumice::passes {
namespace {

constexpr int64_t kColumnAlignment = 8;  // so that each part can still be read in vectors

struct Sibling {
  NodeId product;
  NodeId last;  // the product, or the addition of its bias
};

// The group is rebuilt where its first product stood, so later siblings' constants, which the
// rewrite has not reached yet, are copied over here.
Value copy_constant(const Graph& old, NodeId id, Graph& graph, std::map<NodeId, NodeId>& copies) {
  if (!copies.contains(id)) {
    std::vector<NodeId> inputs;
    for (const NodeId input : old[id].inputs)
      inputs.push_back(copy_constant(old, input, graph, copies).id);
    copies[id] = graph.add(old[id].primitive, old[id].type, inputs);
  }
  return {&graph, copies[id]};
}

bool is_bias(const Graph& graph, NodeId id) {
  const auto varies_by_row = [](const Expr& at) { return at.uses_index(0) || at.uses_symbols(); };
  const IndexMap map = graph.view_of_base(id);
  return graph[graph.base_of(id)].is<prim::Constant>() && map.valid == 1 &&
         std::ranges::none_of(map.coordinates, varies_by_row);
}

// A product with more of an epilogue than its bias is better left alone, to keep that fused.
std::map<NodeId, std::vector<Sibling>> find_siblings(const Graph& graph) {
  const auto consumers = graph.consumers();
  std::map<NodeId, std::vector<Sibling>> by_input;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!node.is<prim::Matmul>() || !node.computes() || node.origin.unit != Unit::Gpu ||
        node.type.rank() != 2 || consumers[id].empty() || !graph[node.inputs[1]].is_constant ||
        !graph[graph.base_of(node.inputs[1])].is<prim::Constant>() ||
        node.type.shape[1].offset() % kColumnAlignment != 0) {
      continue;
    }
    NodeId last = id;
    if (const NodeId reader = consumers[id][0];
        consumers[id].size() == 1 && reader != kNoNode && graph[reader].is(MapOp::Add) &&
        graph[reader].origin.unit == Unit::Gpu && is_bias(graph, graph[reader].inputs[1])) {
      last = reader;
    }
    const auto is_view = [&](NodeId reader) {
      return reader != kNoNode && graph[reader].is<prim::View>();
    };
    if (std::ranges::all_of(consumers[last], is_view))
      by_input[node.inputs[0]].push_back({id, last});
  }
  std::erase_if(by_input, [](const auto& group) { return group.second.size() < 2; });
  return by_input;
}

}  // namespace

Graph merge_siblings(const Graph& graph) {
  const auto groups = find_siblings(graph);
  std::map<NodeId, Value> parts;
  std::map<NodeId, NodeId> copies;
  const auto merge = [&](const Site& site, const std::vector<Sibling>& siblings) {
    Values weights;
    Values biases;
    for (const auto [product, last] : siblings) {
      site.graph.current_origin.include(graph[product].origin);
      site.graph.current_origin.include(graph[last].origin);
      weights.push_back(
          transpose(copy_constant(graph, graph[product].inputs[1], site.graph, copies), 0, 1));
      biases.push_back(
          last == product
              ? full(site.graph, {weights.back().shape(0)}, {}, weights.back().dtype())
              : constant_along(copy_constant(graph, graph[last].inputs[1], site.graph, copies), 1)
                    .value());
    }
    const Value all =
        matmul(site.inputs[0], transpose(concat(weights, 0), 0, 1)) + concat(biases, 0);
    Expr start = 0;
    for (const Sibling& sibling : siblings) {
      const Expr& width = graph[sibling.last].type.shape[1];
      parts[sibling.last] = slice(all, 1, start, width);
      start = start + width;
    }
  };
  return rewrite(graph, [&](const Site& site) {
    if (site.node.is<prim::Matmul>()) {
      const auto group = groups.find(site.node.inputs[0]);
      if (group != groups.end() && group->second[0].product == site.id) merge(site, group->second);
    }
    return parts.contains(site.id) ? parts.at(site.id) : site.unchanged();
  });
}

}  // namespace pumice::passes
