#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ir/deep_products.h"

namespace pumice::passes {
namespace {

// [..., depth, ...] to [..., runs, kProductRun, ...], with the runs as the last axis of the batch.
Value in_runs(Value x, int axis) {
  const Expr runs = ceil_div(x.shape(axis), kProductRun);
  x = pad(cast(x, DType::Float32), axis, 0, runs * kProductRun - x.shape(axis));
  Shape shape = x.shape();
  shape[axis] = kProductRun;
  shape.insert(shape.begin() + axis, runs);
  return move_axis(reshape(x, shape), axis, x.rank() - 2);
}

}  // namespace

Graph split_deep_products(const Graph& graph, const Settings& settings) {
  // A result in halves has a hundred times the tolerance.
  constexpr int64_t kDeepestOfHalves = 16 * kDeepestPlainProduct;
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Matmul>() || !site.on_gpu() || settings.quantizes(site.node))
      return site.unchanged();
    const DType dtype = site.node.type.dtype;
    const Expr depth = site.inputs[0].shape(-1);
    const bool is_lenient = depth.is_constant() && (is_half(dtype) || settings.rounds(site.node));
    if (depth.evaluate(settings.sizes) <= (is_lenient ? kDeepestOfHalves : kDeepestPlainProduct))
      return site.unchanged();
    const int runs = site.node.type.rank() - 2;
    const Value parts = matmul(in_runs(site.inputs[0], runs + 1), in_runs(site.inputs[1], runs));
    return cast(squeeze(reduce(ReduceOp::Sum, parts, {runs}), {runs}), dtype);
  });
}

}  // namespace pumice::passes
