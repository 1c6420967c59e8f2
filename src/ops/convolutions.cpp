#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value convolve(Value x, Value weight, const prim::Convolution& geometry, const Extents& after) {
  if (x.dtype() != weight.dtype()) fail("its input and weight must have one dtype");
  require_equal(*x.graph, x.shape(1), weight.shape(1) * geometry.groups,
                "the channels of its input and weight");
  require_equal(*x.graph, weight.shape(0) % geometry.groups, 0, "its groups and output channels");
  Shape shape{x.shape(0), weight.shape(0)};
  for (int i = 0; i < x.rank() - 2; ++i) {
    const Expr slack = x.shape(2 + i) + geometry.padding[i] + after[i] -
                       (weight.shape(2 + i) - 1) * geometry.dilation[i] - 1;
    x.graph->require(less(-1, slack), "an input no smaller than the kernel");
    shape.push_back(max(slack, 0) / geometry.stride[i] + 1);
  }
  if (product(shape) == 0 || weight.type().size() == 0) return full(*x.graph, shape, {}, x.dtype());
  return add_node(geometry, {x.dtype(), shape}, {x, weight});
}

// A transposed convolution is an ordinary one, with the kernel mirrored, on an input whose
// elements are spread `stride` apart.
Value convolve_transposed(Value x, Value weight, prim::Convolution geometry,
                          const Extents& output_padding) {
  const Expr inputs_per_group = weight.shape(0) / geometry.groups;
  const Expr outputs_per_group = weight.shape(1);
  Shape weight_shape = weight.shape();
  weight_shape[0] = outputs_per_group * geometry.groups;
  weight_shape[1] = inputs_per_group;
  Coordinates mirrored = axes_of(weight_shape);
  const Expr output = mirrored[0];
  mirrored[0] = output / outputs_per_group * inputs_per_group + mirrored[1];
  mirrored[1] = output % outputs_per_group;

  for (int i = 0, axis = 2; axis < x.rank(); ++i, ++axis) {
    mirrored[axis] = weight_shape[axis] - 1 - mirrored[axis];
    Shape spread = x.shape();
    spread[axis] = (spread[axis] - 1) * geometry.stride[i] + 1;
    Coordinates source = axes_of(spread);
    const Expr lands_on_element = less(source[axis] % geometry.stride[i], 1);
    source[axis] = source[axis] / geometry.stride[i];
    const Expr margin = (weight_shape[axis] - 1) * geometry.dilation[i] - geometry.padding[i];
    x = pad(reindex(x, spread, source, lands_on_element), axis, margin, margin + output_padding[i]);
  }
  std::ranges::fill(geometry.stride, 1);
  std::ranges::fill(geometry.padding, 0);
  return convolve(x, reindex(weight, weight_shape, mirrored), geometry, geometry.padding);
}

Value convolution(const Call& call, bool transposed) {
  const Value weight = call.tensor("weight");
  Value x = call.tensor("input");
  const bool batched = x.rank() == weight.rank();
  if (!batched) x = unsqueeze(x, 0);
  const int spatial = weight.rank() - 2;
  if (spatial < 1 || x.rank() != weight.rank()) fail("its input and weight do not match in rank");

  prim::Convolution geometry{call.integers("stride", spatial), Extents(spatial),
                             call.integers("dilation", spatial), call.integer("groups")};
  if (std::min({std::ranges::min(geometry.stride), std::ranges::min(geometry.dilation),
                geometry.groups}) < 1) {
    fail("its stride, dilation and groups must be positive");
  }
  Extents after(spatial);
  if (!call["padding"].as<std::string>()) {
    geometry.padding = after = call.integers("padding", spatial);
  } else if (call.text("padding") == "same") {
    for (int i = 0; i < spatial; ++i) {
      if (!weight.shape(2 + i).is_constant()) fail("'same' padding needs a kernel of fixed size");
      const int64_t total = (weight.shape(2 + i).offset() - 1) * geometry.dilation[i];
      geometry.padding[i] = total / 2;
      after[i] = total - total / 2;
    }
  }
  Value result = transposed ? convolve_transposed(x, weight, geometry,
                                                  call.integers("output_padding", spatial))
                            : convolve(x, weight, geometry, after);
  if (call.given("bias")) result = result + along(call.operand("bias", x.dtype()), 1, x.rank());
  return batched ? result : squeeze(result, {0});
}

}  // namespace

void define_convolutions(Table& table) {
  table.define("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding",
               "input weight bias=None stride=1 padding=0 dilation=1 groups=1",
               [](const Call& call) { return convolution(call, false); });
  table.define("conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
               "input weight bias=None stride=1 padding=0 output_padding=0 groups=1 dilation=1",
               [](const Call& call) { return convolution(call, true); });
  table.define("convolution",
               "input weight bias stride padding dilation transposed output_padding groups",
               [](const Call& call) { return convolution(call, call.flag("transposed")); });
}

}  // namespace pumice::ops
