#include <numeric>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "compiler/passes/shares.h"
#include "ir/deep_products.h"

namespace pumice::passes {
namespace {

// [..., depth, ...] to [..., runs, run, ...], with the runs as the last axis of the batch.
Value in_runs(Value x, int axis, int64_t run) {
  const Expr runs = ceil_div(x.shape(axis), run);
  x = pad(cast(x, DType::Float32), axis, 0, runs * run - x.shape(axis));
  Shape shape = x.shape();
  shape[axis] = run;
  shape.insert(shape.begin() + axis, runs);
  return move_axis(reshape(x, shape), axis, x.rank() - 2);
}

}  // namespace

Graph split_deep_products(const Graph& graph, const DeviceProfile& profile,
                          const Settings& settings) {
  // A result in halves has a hundred times the tolerance.
  constexpr int64_t kDeepestOfHalves = 16 * kDeepestPlainProduct;
  constexpr int64_t kSmallTile = 16;
  constexpr int64_t kMostShares = 4;  // that `split_depth` can be counted on for
  constexpr int64_t kShortestRun = 512;
  constexpr int64_t kManyElements = 1 << 19;
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Matmul>() || !site.on_gpu() || settings.quantizes(site.node))
      return site.unchanged();
    const DType dtype = site.node.type.dtype;
    const Expr depth = site.inputs[0].shape(-1);
    const bool is_lenient = depth.is_constant() && (is_half(dtype) || settings.rounds(site.node));
    const int64_t length = depth.evaluate(settings.sizes);
    const Extents shape = evaluate(site.node.type.shape, settings.sizes);
    const int64_t tiles =
        std::accumulate(shape.begin(), shape.end() - 2,
                        ceil_div(shape.end()[-2], kSmallTile) * ceil_div(shape.back(), kSmallTile),
                        std::multiplies());
    const bool leaves_cores_idle = tiles * kMostShares < profile.cores / 2 &&
                                   length >= 2 * kShortestRun &&
                                   (shape.end()[-2] + shape.back()) * length >= kManyElements;
    if (length <= (is_lenient ? kDeepestOfHalves : kDeepestPlainProduct) && !leaves_cores_idle)
      return site.unchanged();
    int64_t run = kProductRun;
    while (run > kShortestRun && tiles * ceil_div(length, run) < profile.cores) run /= 2;
    const int runs = site.node.type.rank() - 2;
    const Value parts =
        matmul(in_runs(site.inputs[0], runs + 1, run), in_runs(site.inputs[1], runs, run));
    return cast(sum_of_shares(parts, runs), dtype);
  });
}

}  // namespace pumice::passes
