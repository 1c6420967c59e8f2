// Rotary angles mix each column of a head with one that lies half a head away. Side by side, both
// are in one thread's epilogue, which can then write the cache.
#include <algorithm>

#include "compiler/column_reads.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "kernels/group.h"

namespace pumice::passes {
namespace {

// The layer that elementwise work and views lead from.
NodeId layer_under(const Graph& graph, NodeId id, int& steps_left) {
  const Node& node = graph[id];
  if (node.is_constant || --steps_left < 0) return kNoNode;
  if (node.is<prim::Matmul>() && node.type.rank() == 2 && graph[node.inputs[1]].is_constant &&
      !node.multiplies_bytes() && node.origin.unit == Unit::Gpu)
    return id;
  if (!node.is<prim::Map, prim::View>()) return kNoNode;
  for (const NodeId input : node.inputs) {
    if (const NodeId layer = layer_under(graph, input, steps_left); layer != kNoNode) return layer;
  }
  return kNoNode;
}

// How far apart the columns of a pair are, if they are the two halves of blocks. Otherwise 0.
int64_t pair_distance(const ColumnReads& reads) {
  int64_t distance = 0;
  for (const auto& [column, read] : reads.pairs) distance = std::max(distance, read - column);
  if (distance < kScatterLanes || distance % (kScatterLanes / 2) != 0 ||
      reads.columns % (2 * distance) != 0)
    return 0;
  const auto is_in_block = [&](const auto& pair) {
    return pair.first / (2 * distance) == pair.second / (2 * distance) &&
           pair.first % distance == pair.second % distance;
  };
  return std::ranges::all_of(reads.pairs, is_in_block) ? distance : 0;
}

// Along `axis`, blocks of `outer` by `inner` half vectors become `inner` by `outer`.
Value with_halves_dealt(Value x, int axis, int64_t outer, int64_t inner) {
  constexpr int64_t kHalf = kScatterLanes / 2;
  const Shape blocks = joined(part(x.shape(), 0, axis),
                              Shape{x.shape(axis) / (outer * inner * kHalf), outer, inner, kHalf},
                              part(x.shape(), axis + 1, x.rank()));
  return reshape(transpose(reshape(x, blocks), axis + 1, axis + 2), x.shape());
}

}  // namespace

Graph pair_columns(const Graph& graph) {
  std::map<NodeId, int64_t> distances;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!node.is<prim::Scatter>() || node.origin.unit != Unit::Gpu ||
        !graph[node.inputs[0]].is<prim::State>())
      continue;
    int steps_left = 64;
    const NodeId layer = layer_under(graph, node.inputs[1], steps_left);
    if (layer == kNoNode) continue;
    const auto reads =
        find_column_reads(graph, id, layer, [&](NodeId other) { return other < layer; });
    if (const int64_t distance = reads ? pair_distance(*reads) : 0) distances[layer] = distance;
  }
  if (distances.empty()) return graph;
  return rewrite(graph, [&](const Site& site) {
    if (!distances.contains(site.id)) return site.unchanged();
    const int64_t runs = distances.at(site.id) / (kScatterLanes / 2);
    const Value weights = with_halves_dealt(transpose(site.inputs[1], 0, 1), 0, 2, runs);
    const Value paired =
        add_node(site.node.primitive, site.node.type, {site.inputs[0], transpose(weights, 0, 1)});
    return with_halves_dealt(paired, 1, runs, 2);
  });
}

}  // namespace pumice::passes
