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

// Outputs that lie a whole number of strides apart use the same taps of the kernel. So a transposed
// convolution is an ordinary one with a set of channels for each such phase, then interleaved.
Value convolve_transposed(Value x, Value weight, const prim::Convolution& geometry,
                          const Extents& output_padding) {
  const int spatial = x.rank() - 2;
  const Shape strides(geometry.stride.begin(), geometry.stride.end());
  const Expr phases = product(strides);
  const Expr inputs_per_group = weight.shape(0) / geometry.groups;
  const Expr outputs_per_group = weight.shape(1);
  const Expr channels = outputs_per_group * phases * geometry.groups;
  const Coordinates parts = unflatten(
      Expr::index(0, channels), joined(Shape{geometry.groups}, strides, Shape{outputs_per_group}));

  prim::Convolution plain{Extents(spatial, 1), Extents(spatial), Extents(spatial, 1),
                          geometry.groups};
  Shape kernel{channels, inputs_per_group};
  IndexMap taps{{parts[0] * inputs_per_group + Expr::index(1, inputs_per_group), parts.back()}};
  Shape shape{x.shape(0), outputs_per_group * geometry.groups};
  Coordinates phase;
  Coordinates source{Expr::index(0, shape[0]), 0};
  for (int i = 0, axis = 2; i < spatial; ++i, ++axis) {
    const int64_t stride = geometry.stride[i];
    const int64_t padding = geometry.padding[i];
    const Expr reach = (weight.shape(axis) - 1) * geometry.dilation[i] + 1;
    shape.push_back((x.shape(axis) - 1) * stride - 2 * padding + reach + output_padding[i]);
    // With a stride as well, a dilation becomes zeros in the kernel.
    const int64_t gap = stride == 1 ? 1 : geometry.dilation[i];
    plain.dilation[i] = geometry.dilation[i] / gap;
    kernel.push_back(stride == 1 ? weight.shape(axis) : ceil_div(reach, stride));
    const Expr tap = (kernel[axis] - 1 - Expr::index(axis, kernel[axis])) * stride + parts[1 + i];
    taps.coordinates.push_back(tap / gap);
    taps.valid = taps.valid * less(tap % gap, 1) * less(tap / gap, weight.shape(axis));

    const Expr own = Expr::index(axis, shape[axis]) + padding % stride;
    phase.push_back(own % stride);
    source.push_back(own / stride);
    x = pad(x, axis, (kernel[axis] - 1) * plain.dilation[i] - padding / stride,
            (reach - 1 + output_padding[i] - padding) / stride);
  }
  const Expr output = Expr::index(1, shape[1]);
  source[1] = (output / outputs_per_group * phases + flatten(phase, strides)) * outputs_per_group +
              output % outputs_per_group;
  return reindex(convolve(x, view(weight, kernel, {taps}), plain, plain.padding), shape, source);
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
      const int64_t total = ((weight.shape(2 + i) - 1) * geometry.dilation[i]).offset();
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
