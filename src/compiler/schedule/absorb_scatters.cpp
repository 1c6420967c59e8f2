#include "compiler/schedule/absorb_scatters.h"

#include <algorithm>

#include "compiler/column_reads.h"

namespace pumice {
namespace {

// The stored values that the scatter's own kernel would read, beside its base.
std::set<NodeId> tensors_under(const Graph& graph, const Fusion& fusion, NodeId scatter) {
  std::set<NodeId> tensors;
  std::set<NodeId> seen;
  const std::vector<NodeId>& inputs = graph[scatter].inputs;
  for (std::vector<NodeId> pending(inputs.begin() + 1, inputs.end()); !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (!seen.insert(id).second) continue;
    if (fusion.readers.contains(id)) {
      tensors.insert(id);
    } else {
      pending.insert(pending.end(), graph[id].inputs.begin(), graph[id].inputs.end());
    }
  }
  return tensors;
}

// The last of `tensors` to be made, if a product of a matrix makes it and nothing else.
Group* last_product(Fusion& fusion, const Graph& graph, const Partition& partition,
                    const std::set<NodeId>& tensors) {
  std::optional<NodeId> last;
  for (const NodeId id : tensors) {
    if (!fusion.groups.contains(id)) {
      if (graph[id].computes() && lives_on_gpu(graph, id)) return nullptr;  // It is a byproduct.
    } else if (!last || partition.order_of(id) > partition.order_of(*last)) {
      last = id;
    }
  }
  if (!last || partition.state_writers.contains(*last)) return nullptr;
  Group& group = fusion.groups.at(*last);
  const bool suits = group.is_anchored_by<prim::Matmul>(graph) && group.columns_per_result == 1 &&
                     group.byproducts.empty() && graph[*last].type.rank() == 2;
  return suits ? &group : nullptr;
}

}  // namespace

void absorb_scatters(Fusion& fusion, const Graph& graph, const Partition& partition,
                     const std::set<int>& unfused_ops) {
  constexpr size_t kMostScatters = 2;
  constexpr size_t kMostScatterTensors = 6;
  const auto is_unfused = [&](NodeId id) {
    return std::ranges::any_of(graph[id].origin.ops,
                               [&](int op) { return unfused_ops.contains(op); });
  };
  const auto absorb = [&](NodeId scatter) {
    const Node& node = graph[scatter];
    const auto* how = node.as<prim::Scatter>();
    if (!how || how->combine || is_unfused(scatter)) return false;
    const NodeId state = node.inputs[0];
    if (!graph[state].is<prim::State>() || !lives_on_gpu(graph, state) ||
        partition.exports.contains(state) || fusion.readers.at(state) != std::set{scatter})
      return false;
    const std::set<NodeId> tensors = tensors_under(graph, fusion, scatter);
    Group* product = last_product(fusion, graph, partition, tensors);
    if (!product || tensors.contains(state) || tensors.size() > kMostScatterTensors ||
        product->scatters.size() == kMostScatters || is_unfused(product->root) ||
        partition.stages[product->root] != partition.stages[scatter])
      return false;
    const auto reads = find_column_reads(graph, scatter, product->root,
                                         [&](NodeId id) { return fusion.readers.contains(id); });
    if (!reads || !reads->stay_within(kScatterLanes)) return false;

    product->scatters[scatter] = reads->update;
    for (const NodeId id : joined(std::vector{state}, tensors)) {
      std::set<NodeId>& readers = fusion.readers.at(id);
      readers.erase(scatter);
      if (id != product->root) readers.insert(product->root);
      if (readers.empty()) fusion.readers.erase(id);
    }
    return true;
  };
  for (auto& [root, group] : fusion.groups) {
    if (absorb(root)) fusion.absorbed_scatters.insert(root);
  }
}

}  // namespace pumice
