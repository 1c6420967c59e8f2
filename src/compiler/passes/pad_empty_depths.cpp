#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {

// Templates fetch their first step before they know whether there is one.
Graph pad_empty_depths(const Graph& graph) {
  return rewrite(graph, [&](const Site& site) {
    const bool attends = site.node.is<prim::Attention>();
    if (!site.on_gpu() || !(attends || site.node.is<prim::Matmul, prim::GroupedMatmul>()))
      return site.unchanged();
    Values inputs = site.inputs;
    const Expr is_empty = less(inputs[1].shape(-2), 1);
    if (is_empty == 0) return site.unchanged();
    const auto pad_input = [&](size_t i, int from_end) {
      inputs[i] = pad(inputs[i], inputs[i].rank() - from_end, 0, is_empty);
    };
    pad_input(1, 2);
    attends ? pad_input(2, 2) : pad_input(0, 1);
    for (size_t mask = prim::Attention::kFactors; mask < inputs.size(); ++mask) pad_input(mask, 1);
    return add_node(site.node.primitive, site.node.type, inputs);
  });
}

}  // namespace pumice::passes
