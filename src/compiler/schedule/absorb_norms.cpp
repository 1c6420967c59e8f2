#include "compiler/schedule/absorb_norms.h"

#include <algorithm>

#include "kernels/template.h"

namespace pumice {
namespace {

constexpr size_t kMostNormTensors = 6;

// The condition on the sizes under which the group's template can repeat a norm.
Expr absorbing_condition(const Graph& graph, const Group& group) {
  Expr condition = 0;
  for (const TemplateChoice& choice : choose_templates(graph, group)) {
    if (choice.kind->absorbs_norms()) condition = condition + choice.condition;
  }
  return condition;
}

class Absorber {
 public:
  Absorber(const Graph& graph, const Fusion& fusion)
      : graph_(graph), fusion_(fusion), consumers_(graph.consumers()) {}

  // Whether each use of `id` is as the rows of a product, with the last axis as the depth.
  bool only_feeds_products(NodeId id) const {
    return std::ranges::all_of(consumers_[id], [&](NodeId reader) {
      if (reader == kNoNode) return false;
      const Node& node = graph_[reader];
      if (const auto* view = node.as<prim::View>()) {
        const Coordinates& source = view->source.coordinates;
        const int last = node.type.rank() - 1;
        return view->is_bijection() && last >= 0 && !fusion_.readers.contains(reader) &&
               node.type.shape.back() == graph_[id].type.shape.back() &&
               source.back() == axes_of(node.type.shape).back() &&
               std::none_of(source.begin(), source.end() - 1,
                            [&](const Expr& at) { return at.uses_index(last); }) &&
               only_feeds_products(reader);
      }
      return node.is<prim::Matmul>() && node.inputs[0] == id && node.inputs[1] != id;
    });
  }

  // The stored values that a group reads. Nothing, unless it only maps and sums floats.
  std::optional<std::set<NodeId>> tensors_of(NodeId root) const {
    std::set<NodeId> tensors;
    std::set<NodeId> seen;
    for (std::vector<NodeId> pending{root}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (!seen.insert(id).second) continue;
      const Node& node = graph_[id];
      const auto* reduction = node.as<prim::Reduce>();
      if (id != root && fusion_.readers.contains(id)) {
        tensors.insert(id);
      } else if (reduction ? reduction->op == ReduceOp::Sum && is_floating(node.type.dtype)
                           : node.is<prim::Map, prim::View, prim::Literal, prim::Iota>()) {
        pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
      } else {
        return std::nullopt;
      }
    }
    return tensors;
  }

 private:
  const Graph& graph_;
  const Fusion& fusion_;
  const std::vector<std::vector<NodeId>> consumers_;
};

}  // namespace

void absorb_norms(Fusion& fusion, const Graph& graph, const std::set<NodeId>& required,
                  const std::set<int>& unfused_ops, const std::vector<int>& stages) {
  const Absorber absorber(graph, fusion);
  std::set<NodeId> state_writers;
  for (const StateSlot& state : graph.states) state_writers.insert(state.next);
  const auto is_unfused = [&](NodeId id) {
    return std::ranges::any_of(graph[id].origin.ops,
                               [&](int op) { return unfused_ops.contains(op); });
  };
  for (const auto& [root, group] : fusion.groups) {
    if (group.column_axes != std::vector{graph[root].type.rank() - 1} || required.contains(root) ||
        !group.byproducts.empty() || !exact_quotient(group.columns[0], kVectorHalves) ||
        is_unfused(root)) {
      continue;
    }
    const std::set<NodeId> readers = fusion.readers.at(root);
    const Expr few = absorbing_condition(graph, fusion.groups.at(*readers.begin()));
    const auto can_absorb = [&, norm = root](NodeId reader) {
      return absorbing_condition(graph, fusion.groups.at(reader)) == few && !is_unfused(reader) &&
             stages[reader] == stages[norm] && !state_writers.contains(reader);
    };
    if (few == 0 || !std::ranges::all_of(readers, can_absorb) ||
        !absorber.only_feeds_products(root))
      continue;
    const auto tensors = absorber.tensors_of(root);
    if (!tensors || tensors->size() > kMostNormTensors) continue;
    for (const NodeId tensor : *tensors)
      fusion.readers.at(tensor).insert(readers.begin(), readers.end());
    fusion.absorbed_norms[root] = few;
  }
}

}  // namespace pumice
