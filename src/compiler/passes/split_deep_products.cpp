#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "compiler/passes/shares.h"
#include "ir/deep_products.h"
#include "kernels/products/few_rows.h"

namespace pumice::passes {
namespace {

constexpr int64_t kShortestRun = 512;
constexpr int64_t kRunMultiple = 128;  // which the usual groups of low-bit weights divide

// [..., depth, ...] to [..., runs, run, ...], with the runs as the last axis of the batch.
Value in_runs(Value x, int axis, int64_t run) {
  const Expr runs = ceil_div(x.shape(axis), run);
  x = pad(x, axis, 0, runs * run - x.shape(axis));
  Shape shape = x.shape();
  shape[axis] = run;
  shape.insert(shape.begin() + axis, runs);
  return move_axis(reshape(x, shape), axis, x.rank() - 2);
}

// A product at the example's sizes.
struct DeepProduct {
  DeepProduct(const Site& site, const Sizes& sizes)
      : depth(site.inputs[0].shape(-1).evaluate(sizes)) {
    constexpr int64_t kSmallTile = 16;
    const Extents shape = evaluate(site.node.type.shape, sizes);
    const int64_t batch = element_count(part(shape, 0, site.node.type.rank() - 2));
    const int64_t rows = shape.end()[-2];
    const bool takes_vectors = rows <= templates::kFewRows && site.inputs[1].node().is_constant;
    tiles = batch * ceil_div(rows, kSmallTile) *
            ceil_div(shape.back(), takes_vectors ? kSmallTile / 2 : kSmallTile);
    operand_elements = batch * (rows + shape.back()) * depth;
  }

  // The shallower ones gain less than their sum costs, unless almost every core is idle.
  bool leaves_cores_idle(int cores) const {
    constexpr int64_t kManyElements = 1 << 19;
    const int64_t least_depth = (8 * tiles < cores ? 2 : 8) * kShortestRun;
    return 2 * tiles < cores && depth >= least_depth && operand_elements >= kManyElements;
  }

  int64_t depth;
  int64_t tiles;  // at the most
  int64_t operand_elements;
};

}  // namespace

Graph split_deep_products(const Graph& graph, const DeviceProfile& profile,
                          const Settings& settings) {
  // A result in halves has a hundred times the tolerance.
  constexpr int64_t kDeepestOfHalves = 16 * kDeepestPlainProduct;
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Matmul>() || !site.on_gpu() || site.node.multiplies_bytes())
      return site.unchanged();
    const DType dtype = site.node.type.dtype;
    const bool is_lenient =
        site.inputs[0].shape(-1).is_constant() && (is_half(dtype) || settings.rounds(site.node));
    const DeepProduct product(site, settings.sizes);
    const bool is_too_deep = product.depth > (is_lenient ? kDeepestOfHalves : kDeepestPlainProduct);
    if (!is_too_deep && !product.leaves_cores_idle(profile.cores)) return site.unchanged();

    int64_t run = kProductRun;
    while (run > kShortestRun && product.tiles * ceil_div(product.depth, run) < profile.cores)
      run /= 2;
    // Alike, so that little is padding.
    if (site.inputs[0].shape(-1).is_constant())
      run = round_up(ceil_div(product.depth, ceil_div(product.depth, run)), kRunMultiple);
    const auto operand = [&](int i) {
      return is_too_deep ? cast(site.inputs[i], DType::Float32) : site.inputs[i];
    };
    const int runs = site.node.type.rank() - 2;
    const Value a = in_runs(operand(0), runs + 1, run);
    Shape shape = site.node.type.shape;
    shape.insert(shape.begin() + runs, a.shape(runs));
    const Value parts =
        add_node(prim::Matmul{}, {a.dtype(), shape}, {a, in_runs(operand(1), runs, run)});
    return cast(sum_of_shares(parts, runs, site.node.type.shape), dtype);
  });
}

}  // namespace pumice::passes
