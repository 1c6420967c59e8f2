// Suppression goes through the boxes in order, on one core. All the cores can compare them first.
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {

Graph compare_boxes(const Graph& graph) {
  return rewrite(graph, [&](const Site& site) {
    const auto* suppress = site.node.as<prim::Suppress>();
    if (!suppress || !site.on_gpu()) return site.unchanged();
    constexpr int64_t kBits = prim::Suppress::kWordBits;
    const Value boxes = site.inputs[0];
    const Expr count = boxes.shape(0);
    const Shape pairs{ceil_div(count, kBits), count, kBits};
    const Coordinates at = axes_of(pairs);
    const Expr other = at[0] * kBits + at[2];
    Values a;
    Values b;
    for (int corner = 0; corner < 4; ++corner) {
      a.push_back(reindex(boxes, pairs, {min(other, count - 1), corner}));
      b.push_back(reindex(boxes, pairs, {at[1], corner}));
    }
    const auto area = [](const Values& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
    const auto shared = [&](int axis) {
      return maximum(minimum(a[axis + 2], b[axis + 2]) - maximum(a[axis], b[axis]), 0);
    };
    const Value both = shared(0) * shared(1);
    const Value overlaps = (both / (area(a) + area(b) - both) > suppress->threshold) &
                           iota(site.graph, pairs, less(other, at[1]), DType::Bool);
    const Value bits = map(MapOp::ShiftLeft, cast(overlaps, DType::Int32),
                           iota(site.graph, pairs, at[2], DType::Int32));
    return add_node(*suppress, site.node.type, {squeeze(reduce(ReduceOp::Sum, bits, {2}), {2})});
  });
}

}  // namespace pumice::passes
