#include <algorithm>

#include "passes/passes.h"
#include "passes/rewrite.h"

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

// Templates read both operands along the depth, 16 bytes at a time.
Graph pack_weights(const Graph& graph) {
  constexpr int64_t kVector = 8;
  return rewrite(graph, [&](const Site& site) {
    const auto is_weight = [](Value x) { return x.node().is_constant; };
    if (!site.node.is<prim::Matmul>() || !site.on_gpu() ||
        std::ranges::none_of(site.inputs, is_weight)) {
      return site.unchanged();
    }
    const int last = site.node.type.rank() - 1;
    const int64_t depth = site.inputs[0].shape(last).hint();
    const auto along_depth = [&](Value x) {
      x = pad(x, last, 0, round_up(depth, kVector) - depth);
      return is_weight(x) ? packed(x) : x;
    };
    const Value b = along_depth(transpose(site.inputs[1], last - 1, last));
    return add_node(prim::Matmul{}, site.node.type,
                    {along_depth(site.inputs[0]), transpose(b, last - 1, last)});
  });
}

}  // namespace pumice::passes
