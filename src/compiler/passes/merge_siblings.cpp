#include <algorithm>
#include <map>
#include <set>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

constexpr int64_t kColumnAlignment = 8;  // so that each part can still be read in vectors

using Consumers = std::vector<std::vector<NodeId>>;

struct Sibling {
  NodeId product;
  NodeId last;  // the product, or the addition of its bias
};

bool is_bias(const Graph& graph, NodeId id) {
  const auto varies_by_row = [](const Expr& at) { return at.uses_index(0) || at.uses_symbols(); };
  const IndexMap map = graph.view_of_base(id);
  return graph[graph.base_of(id)].is<prim::Constant>() && map.valid == 1 &&
         std::ranges::none_of(map.coordinates, varies_by_row);
}

// The format or the dtype in which weights are stored. Nothing, if they are computed.
using Storage = std::pair<WeightFormat, DType>;
std::optional<Storage> storage_of(const Graph& graph, NodeId weights) {
  const Node* base = &graph[graph.base_of(weights)];
  if (const auto* how = base->as<prim::Decode>()) return Storage{how->format, base->type.dtype};
  if (base->is(MapOp::Cast) && is_half(graph[base->inputs[0]].type.dtype))
    base = &graph[graph.base_of(base->inputs[0])];
  return base->is<prim::Constant>() ? std::optional(Storage{{}, base->type.dtype}) : std::nullopt;
}

bool is_layer(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.is<prim::Matmul>() && !node.multiplies_bytes() && node.computes() &&
         node.origin.unit == Unit::Gpu && node.type.rank() == 2 &&
         graph[node.inputs[1]].is_constant && storage_of(graph, node.inputs[1]) &&
         node.type.shape[1].offset() % kColumnAlignment == 0;
}

// Whether all that is made from the two products is one elementwise function of both.
bool meet(const Consumers& consumers, const Graph& graph, NodeId first, NodeId second) {
  constexpr int kMostSteps = 40;
  std::set<NodeId> pending{first, second};
  for (int step = 0; step < kMostSteps && pending.size() > 1; ++step) {
    for (const NodeId reader : consumers[pending.extract(pending.begin()).value()]) {
      if (reader == kNoNode || !graph[reader].is<prim::Map>() ||
          graph[reader].origin.unit != Unit::Gpu)
        return false;
      pending.insert(reader);
    }
  }
  return pending.size() == 1;
}

struct Family {
  std::vector<Sibling> siblings;
  bool interleaved;
};

// By the first product of each. One with more of an epilogue than its bias is better left alone,
// to keep that fused.
std::map<NodeId, Family> find_families(const Graph& graph, const Settings& settings) {
  constexpr size_t kMostGates = 8;  // for one input, which bounds the search for pairs
  const Consumers consumers = graph.consumers();
  // The input, how the weights are stored, and whether they are rounded.
  using Key = std::tuple<NodeId, std::optional<Storage>, bool>;
  std::map<Key, std::vector<Sibling>> plain;
  std::map<Key, std::vector<NodeId>> unpaired;
  std::map<NodeId, Family> families;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!is_layer(graph, id) || consumers[id].empty()) continue;
    const Key key{graph[id].inputs[0], storage_of(graph, graph[id].inputs[1]),
                  settings.rounds(graph[id])};
    NodeId last = id;
    if (const NodeId reader = consumers[id][0];
        consumers[id].size() == 1 && reader != kNoNode && graph[reader].is(MapOp::Add) &&
        graph[reader].origin.unit == Unit::Gpu && is_bias(graph, graph[reader].inputs[1])) {
      last = reader;
    }
    const auto is_view = [&](NodeId reader) {
      return reader != kNoNode && graph[reader].is<prim::View>();
    };
    if (std::ranges::any_of(consumers[last], is_view)) {
      plain[key].push_back({id, last});
      continue;
    }
    std::vector<NodeId>& gates = unpaired[key];
    const auto gate = std::ranges::find_if(
        gates, [&](NodeId other) { return meet(consumers, graph, other, id); });
    if (gate != gates.end()) {
      families[*gate] = {{{*gate, *gate}, {id, id}}, true};
      gates.erase(gate);
    } else if (gates.size() < kMostGates) {
      gates.push_back(id);
    }
  }
  for (const auto& [key, siblings] : plain) {
    if (siblings.size() > 1) families[siblings[0].product] = {siblings, false};
  }
  return families;
}

}  // namespace

Graph merge_siblings(const Graph& graph, const Settings& settings) {
  const auto families = find_families(graph, settings);
  std::map<NodeId, Value> parts;
  std::map<NodeId, NodeId> copies;
  const auto merge = [&](const Site& site, const Family& family) {
    const std::vector<Sibling>& siblings = family.siblings;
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
    if (family.interleaved) {
      const Expr width = weights[0].shape(0);
      const Value both = concat({unsqueeze(weights[0], 1), unsqueeze(weights[1], 1)}, 1);
      const Value all =
          matmul(site.inputs[0], transpose(reshape(both, {2 * width, both.shape(2)}), 0, 1));
      for (const int side : {0, 1}) parts[siblings[side].last] = slice(all, 1, side, width, 2);
      return;
    }
    Value all = matmul(site.inputs[0], transpose(concat(weights, 0), 0, 1));
    const auto has_bias = [](const Sibling& sibling) { return sibling.last != sibling.product; };
    if (std::ranges::any_of(siblings, has_bias)) all = all + concat(biases, 0);
    Expr start = 0;
    for (const Sibling& sibling : siblings) {
      const Expr& width = graph[sibling.last].type.shape[1];
      parts[sibling.last] = slice(all, 1, start, width);
      start = start + width;
    }
  };
  return rewrite(graph, [&](const Site& site) {
    if (families.contains(site.id)) merge(site, families.at(site.id));
    return parts.contains(site.id) ? parts.at(site.id) : site.unchanged();
  });
}

}  // namespace pumice::passes
