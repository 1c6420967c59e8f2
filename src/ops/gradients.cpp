// The backward operators of core ATen, for graphs that compute a gradient. Pooling has its own.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Bound list_of(const Shape& sizes) {
  Bound::List items;
  for (const Expr& size : sizes) items.push_back({Scalar{DType::Int64, size}});
  return {items};
}

// Sums over every axis along which `shape`, aligned with the last axes of `x`, has size 1.
Value sum_to(Value x, const Shape& shape) {
  return invoke(*x.graph, "sum_to_size", {{x}, list_of(shape)})[0];
}

// With respect to the input, the weight and the bias. `input` and `gradient` are standardised over
// `axes`, and the weight is laid out as `affine`.
Values norm_gradients(const Call& call, const Shape& shape, const std::vector<int>& axes,
                      const Shape& affine) {
  const Value input = call.tensor("input");
  const Value x = reshape(widen(input), shape);
  const Value gradient = reshape(call.operand("grad_out", x.dtype()), shape);
  const Shape statistics = sum(x, axes).shape();
  const Value scale = reshape(call.operand("rstd", x.dtype()), statistics);
  const Value standard = (x - reshape(call.operand("mean", x.dtype()), statistics)) * scale;
  const Value inner = call.given("weight")
                          ? gradient * reshape(call.operand("weight", x.dtype()), affine)
                          : gradient;
  const Value outer = (inner - mean(inner, axes) - standard * mean(inner * standard, axes)) * scale;
  return {cast(reshape(outer, input.shape()), input.dtype()),
          cast(sum_to(gradient * standard, affine), input.dtype()),
          cast(sum_to(gradient, affine), input.dtype())};
}

Values layer_norm_gradients(const Call& call) {
  const Value x = call.tensor("input");
  const Shape affine = call.sizes("normalized_shape");
  const int first = x.rank() - static_cast<int>(affine.size());
  if (first < 0) fail("its normalized_shape has more axes than its input");
  return norm_gradients(call, x.shape(), axis_range(first, x.rank()), affine);
}

Values group_norm_gradients(const Call& call) {
  const Expr groups = call.size("group");
  const Expr members = call.size("C") / groups;
  const Values all = norm_gradients(call, {call.size("N"), groups, members, call.size("HxW")},
                                    {2, 3}, {groups, members, 1});
  return {all[0], flattened(all[1]), flattened(all[2])};
}

Values convolution_gradients(const Call& call) {
  const Value weight = call.tensor("weight");
  const Value input = of_rank(call.tensor("input"), weight.rank(), "input");
  const Value gradient = of_rank(call.tensor("grad_output"), weight.rank(), "gradient");
  const int spatial = weight.rank() - 2;
  if (spatial < 1) fail("its weight needs a spatial axis");
  // The kernel slides over `image`, and `positions` has one element for each place that it stops.
  const bool transposed = call.flag("transposed");
  const Value image = transposed ? gradient : input;
  const Value positions = transposed ? input : gradient;
  const Window window{part(weight.shape(), 2, weight.rank()), call.integers("stride", spatial),
                      call.integers("padding", spatial), call.integers("dilation", spatial),
                      part(positions.shape(), 2, weight.rank())};

  // Output padding below the stride covers whatever the forward pass left unread.
  Shape slack;
  for (const int64_t stride : window.stride) slack.emplace_back(stride - 1);
  Value of_input = invoke(call.graph, "convolution",
                          {{gradient},
                           {weight},
                           {},
                           call["stride"],
                           call["padding"],
                           call["dilation"],
                           {!transposed},
                           list_of(slack),
                           call["groups"]})[0];
  for (int axis = 2; axis < input.rank(); ++axis)
    of_input = slice(of_input, axis, 0, input.shape(axis));

  const Expr groups = call.size("groups");
  const Expr count = product(window.positions);
  const Value patches = reshape(windows(image, window), {image.shape(0), groups, weight.shape(1),
                                                         count, product(window.size)});
  const Value scales =
      reshape(positions, {image.shape(0), groups, weight.shape(0) / groups, count});
  const Bound equation{std::string("ngop,ngipk->goik")};
  const Value of_weight =
      invoke(call.graph, "einsum", {equation, {Bound::List{{scales}, {patches}}}})[0];
  const Value of_bias = sum_to(gradient, joined(Shape{gradient.shape(1)}, Shape(spatial, 1)));
  return {of_input, reshape(of_weight, weight.shape()), flattened(of_bias)};
}

Value embedding_gradient(const Call& call) {
  const Value indices = flattened(call.operand("indices", DType::Int64));
  const Value gradient = call.tensor("grad_output");
  const auto add_rows = [&](Value rows) {
    const Value zeros =
        full(call.graph, {call.size("num_weights"), rows.shape(1)}, {}, rows.dtype());
    return invoke(call.graph, "index_add", {{zeros}, {int64_t{0}}, {indices}, {rows}})[0];
  };
  const Value counts = along(
      cast(~equals(indices, call.operand("padding_idx", DType::Int64)), gradient.dtype()), 0, 2);
  const Value total =
      add_rows(where(counts > 0, reshape(gradient, {indices.shape(0), gradient.shape(-1)}), 0));
  return call.flag("scale_grad_by_freq") ? total / maximum(add_rows(counts), 1) : total;
}

}  // namespace

void define_gradients(Table& table) {
  table.define("_softmax_backward_data", "grad_output output dim input_dtype",
               [](const Call& call) {
                 const Value y = widen(call.tensor("output"));
                 const Value scaled = widen(call.tensor("grad_output")) * y;
                 return cast(scaled - y * sum(scaled, call.axes("dim", y.rank())),
                             call.dtype("input_dtype", y.dtype()));
               });
  table.define("native_dropout_backward", "grad_output mask scale", [](const Call& call) {
    const DType dtype = call.tensor("grad_output").dtype();
    const Value wide = widen(call.tensor("grad_output"));
    return cast(wide * call.operand("mask", wide.dtype()) * call.real("scale"), floating(dtype));
  });
  table.define("native_layer_norm_backward",
               "grad_out input normalized_shape mean rstd weight bias output_mask",
               layer_norm_gradients);
  table.define("native_group_norm_backward",
               "grad_out input mean rstd weight N C HxW group output_mask", group_norm_gradients);
  table.define("convolution_backward",
               "grad_output input weight bias_sizes stride padding dilation transposed "
               "output_padding groups output_mask",
               convolution_gradients);
  table.define("embedding_dense_backward",
               "grad_output indices num_weights padding_idx scale_grad_by_freq",
               embedding_gradient);
}

}  // namespace pumice::ops
