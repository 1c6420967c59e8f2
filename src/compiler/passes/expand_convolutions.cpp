// Both forms put channels last in their result, and undo that with a view. The next convolution
// reads through that view, so tensors stay channels-last with no copy.
#include <bit>
#include <numeric>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

struct Problem {
  explicit Problem(const Site& site)
      : geometry(*site.node.as<prim::Convolution>()),
        x(site.inputs[0]),
        weights(site.inputs[1]),
        shape(site.node.type.shape),
        spatial(x.rank() - 2),
        pixels(part(shape, 2, x.rank())),
        window(part(weights.shape(), 2, x.rank())),
        channels(weights.shape(1)),
        outputs(weights.shape(0) / geometry.groups) {}

  /// [N, C, pixels..., window...]
  Value patches() const {
    return windows(x, {window, geometry.stride, geometry.padding, geometry.dilation, pixels});
  }

  const prim::Convolution& geometry;
  Value x;
  Value weights;
  Shape shape;
  int spatial;
  Shape pixels;
  Shape window;
  Expr channels;  // in one group
  Expr outputs;   // in one group
};

// Each output sums its own few products: [N, pixels..., O, channels, window...].
Value direct(const Problem& p) {
  const int output_axis = 1 + p.spatial;
  const Shape shape = joined(Shape{p.shape[0]}, p.pixels, Shape{p.shape[1], p.channels}, p.window);
  const Coordinates axes = axes_of(shape);
  const int rank = static_cast<int>(shape.size());
  const Expr channel = axes[output_axis] / p.outputs * p.channels + axes[output_axis + 1];
  const Value patches = reindex(p.patches(), shape,
                                joined(Coordinates{axes[0], channel}, part(axes, 1, output_axis),
                                       part(axes, output_axis + 2, rank)));
  Value weights = p.weights;
  if (weights.node().is_constant) {
    weights = move_axis(copy(move_axis(weights, 0, weights.rank() - 1)), weights.rank() - 1, 0);
  }
  const DType exact = is_half(p.x.dtype()) ? DType::Float32 : p.x.dtype();
  const std::vector<int> summed = axis_range(output_axis + 1, output_axis + 2 + p.spatial);
  const Value products = cast(patches, exact) * cast(broadcast_to(weights, shape), exact);
  const Value total = cast(reduce(ReduceOp::Sum, products, summed), p.x.dtype());
  return move_axis(squeeze(total, summed), output_axis, 1);
}

// [groups, N * pixels, depth] times [groups, depth, outputs].
Value implicit_gemm(const Problem& p) {
  const Expr groups = p.geometry.groups;
  Value patches =
      reshape(p.patches(), joined(Shape{p.shape[0], groups, p.channels}, p.pixels, p.window));
  Value weights = reshape(p.weights, joined(Shape{groups, p.outputs, p.channels}, p.window));

  // Depth runs along whatever is contiguous in the input: channels, except in the model's own
  // input, where a row of the window is, once padded to divide a vector.
  const bool is_planar = p.x.node().is<prim::Input>() && p.window.back().min() > 1;
  if (is_planar && p.window.back().is_constant()) {
    const int64_t width = p.window.back().offset();
    const int64_t padded =
        width < kVectorHalves ? static_cast<int64_t>(std::bit_ceil(uint64_t(width))) : width;
    patches = pad(patches, patches.rank() - 1, 0, padded - width);
    weights = pad(weights, weights.rank() - 1, 0, padded - width);
  }
  const auto depth_axes = [&](int first_window_axis) {
    const std::vector<int> window = axis_range(first_window_axis, first_window_axis + p.spatial);
    return is_planar ? joined(std::vector{2}, window) : joined(window, std::vector{2});
  };
  patches = permute(
      patches, joined(std::vector{1, 0}, axis_range(3, 3 + p.spatial), depth_axes(3 + p.spatial)));
  weights = permute(weights, joined(std::vector{0, 1}, depth_axes(3)));

  const Expr depth = product(part(weights.shape(), 2, weights.rank()));
  const Value result = matmul(reshape(patches, {groups, p.shape[0] * product(p.pixels), depth}),
                              transpose(reshape(weights, {groups, p.outputs, depth}), 1, 2));
  const Value unfolded =
      reshape(result, joined(Shape{groups, p.shape[0]}, p.pixels, Shape{p.outputs}));
  return reshape(
      permute(unfolded, joined(std::vector{1, 0, 2 + p.spatial}, axis_range(2, 2 + p.spatial))),
      p.shape);
}

}  // namespace

Graph expand_convolutions(const Graph& graph) {
  constexpr int64_t kFewestOutputsForGemm = 8;
  return rewrite(graph, [](const Site& site) {
    if (!site.node.is<prim::Convolution>() || !site.on_gpu()) return site.unchanged();
    const Problem problem(site);
    const bool narrow = problem.outputs.max() < kFewestOutputsForGemm &&
                        (problem.geometry.groups > 1 || problem.channels == 1);
    return narrow ? direct(problem) : implicit_gemm(problem);
  });
}

}  // namespace pumice::passes
