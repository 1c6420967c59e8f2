#include <algorithm>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "kernels/products/matrix_units.h"

namespace pumice::passes {

Value packed(Value weights) {
  const Graph& graph = *weights.graph;
  const TensorType& base = graph[graph.base_of(weights.id)].type;
  // A broadcast is smaller as it is; a layout that is right already can be shared with other uses.
  const IndexMap map = graph.view_of_base(weights.id);
  if (map.valid == 1 && base.size().hint() * 2 <= weights.type().size().hint()) return weights;
  const bool is_row_major = map.valid == 1 && base.offset(map.coordinates) ==
                                                  weights.type().offset(axes_of(weights.shape()));
  return is_row_major ? weights : copy(weights);
}

namespace {

constexpr int64_t kStep = 32;

// Eight threads load one step of the depth from two neighbouring columns. Stored side by side,
// those are one cache line.
Value in_pairs(Value weights) {
  const int rank = weights.rank();
  const Shape blocks = joined(part(weights.shape(), 0, rank - 2),
                              Shape{weights.shape(-2) / 2, 2, weights.shape(-1) / kStep, kStep});
  const Value stored = copy(transpose(reshape(weights, blocks), rank - 1, rank));
  return reshape(transpose(stored, rank - 1, rank), weights.shape());
}

}  // namespace

// Templates read both operands along the depth, 16 bytes at a time.
Graph pack_weights(const Graph& graph, const DeviceProfile& profile, const Settings& settings) {
  // Tied weights keep the layout of their table, so that they are stored once.
  std::set<NodeId> tables;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<prim::Gather>()) tables.insert(graph.base_of(graph[id].inputs[0]));
  }
  return rewrite(graph, [&](const Site& site) {
    const auto is_weight = [](Value x) { return x.node().is_constant; };
    if (!site.node.is<prim::Matmul, prim::GroupedMatmul>() || !site.on_gpu() ||
        has_coded_weights(graph, site.node) ||
        std::ranges::none_of(part(site.inputs, 0, 2), is_weight)) {
      return site.unchanged();
    }
    const int last = site.inputs[1].rank() - 1;
    const int64_t depth = site.inputs[0].shape(-1).hint();
    const auto along_depth = [&](Value x) {
      x = pad(x, x.rank() - 1, 0,
              round_up(depth, site.node.multiplies_bytes() ? kVectorBytes : kVectorHalves) - depth);
      return is_weight(x) ? packed(x) : x;
    };
    Value b = transpose(site.inputs[1], last - 1, last);
    const NodeId stored = graph.base_of(site.node.inputs[1]);
    const bool pairs =
        profile.features.matrix_registers && is_weight(b) &&
        has_matrix_units_for(settings.rounds(site.node) ? settings.half_dtype : b.dtype(),
                             profile.features) &&
        depth % kStep == 0 && b.shape(-2).offset() % 2 == 0 && !tables.contains(stored) &&
        graph[stored].type.size().hint() * 2 > b.type().size().hint();
    b = pairs ? in_pairs(b) : along_depth(b);
    Values inputs = site.inputs;
    inputs[0] = along_depth(inputs[0]);
    inputs[1] = transpose(b, last - 1, last);
    return add_node(site.node.primitive, site.node.type, inputs);
  });
}

}  // namespace pumice::passes
