// The quantised operators of ExecuTorch's Vulkan delegate, taken apart into those that it fused.
// The exporter pads the last axis of weights, scales and biases. It also adds sums of the weights,
// which only its own shaders need.
#include "ops/codes.h"
#include "ops/executorch.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

constexpr CodeRange kInt8 = CodeRange::of_bits(8);
constexpr CodeRange kInt4 = CodeRange::of_bits(4);

Value without_padding(Value x, const Expr& length) {
  if (x.rank() == 0) fail("its weights must have an axis");
  x.graph->require(less(length, x.shape(-1) + 1), "weights for each channel");
  return slice(x, x.rank() - 1, 0, length);
}

std::optional<Value> bias_for(const Call& call, const Expr& channels) {
  if (!call.given("bias")) return std::nullopt;
  return without_padding(call.tensor("bias"), channels);
}

// Some operators get codes, and others get floats that they must quantise.
Value on_grid(Value x, Value scale, Value zero_point) {
  if (is_floating(x.dtype())) x = cast(quantize(widen(x), scale, zero_point, kInt8), DType::Int8);
  return dequantize(x, scale, zero_point, kInt8, DType::Float32);
}

// The tensor `name`, on the grid of the arguments that are named after it.
Value real_argument(const Call& call, const std::string& name) {
  const Value scale = call.operand(name + "_scale", DType::Float32);
  const Value zero_point = call.operand(name + "_zero_point", DType::Float32);
  return on_grid(call.tensor(name), scale, zero_point);
}

Value output_codes(const Call& call, Value x, Value scale) {
  if (call.given("activation") && call.text("activation") != "none") {
    if (call.text("activation") != "relu") fail("its activation must be none or relu");
    x = maximum(x, 0);
  }
  const Value zero_point = call.operand("output_zero_point", DType::Float32);
  return cast(quantize(x, scale, zero_point, kInt8), DType::Int8);
}

Value output_codes(const Call& call, Value x) {
  return output_codes(call, x, call.operand("output_scale", DType::Float32));
}

// `codes` have a row for each output channel.
Value real_rows(const Call& call, Value codes, CodeRange range, DType dtype) {
  const Value scales = without_padding(flattened(call.tensor("scales")), codes.shape(0));
  return dequantize_rows(codes, scales, {}, range, dtype);
}

Value linear_of_int8(const Call& call) {
  const Value x = real_argument(call, "input");
  const Value codes = without_padding(of_rank(call.tensor("weight"), 2, "weight"), x.shape(-1));
  return linear(x, real_rows(call, codes, kInt8, x.dtype()), bias_for(call, codes.shape(0)));
}

Value linear_of_int4_rows(const Call& call) {
  const Value x = call.tensor("input");
  const Value codes = unpack_codes(call.tensor("weight"), 4, FirstCode::InHighBits, x.shape(-1));
  return linear(x, real_rows(call, codes, kInt4, x.dtype()));
}

// Its scales are [groups, output channels].
Value linear_of_int4_groups(const Call& call, Value x) {
  const Value codes = unpack_codes(call.tensor("weight"), 4, FirstCode::InLowBits, x.shape(-1));
  const Value scales = without_padding(of_rank(call.tensor("scales"), 2, "scales"), codes.shape(0));
  require_equal(call.graph, scales.shape(0) * call.size("group_size"), x.shape(-1),
                "a row and its whole groups");
  return linear(x, dequantize_rows(codes, transposed(scales), {}, kInt4, x.dtype()),
                bias_for(call, codes.shape(0)));
}

// Its input comes with the grid that was chosen for each token.
Value linear_of_int8_tokens(const Call& call) {
  const Value x = call.tensor("input");
  const Shape tokens = joined(part(x.shape(), 0, std::max(x.rank() - 1, 0)), Shape{1});
  const Value scale = reshape(call.operand("input_scale", DType::Float32), tokens);
  const Value zero_point = reshape(call.tensor("input_zero_point"), tokens);
  return cast(linear_of_int4_groups(call, on_grid(x, scale, zero_point)), x.dtype());
}

// Weights are [outputs, height * width * inputs of a group], or if depthwise
// [height, width, outputs].
Value convolution_of_int8(const Call& call) {
  const Value x = of_rank(real_argument(call, "input"), 4, "input");
  const Extents size = call.integers("kernel_size", 2);
  const int64_t groups = call.integer("groups");
  if (groups < 1) fail("its groups must be positive");
  const Expr inputs = x.shape(1) / groups;
  const Expr taps = inputs * size[0] * size[1];
  Value codes = call.tensor("weight");
  if (codes.rank() == 3) codes = transposed(reshape(codes, {taps, codes.shape(2)}));
  codes = without_padding(of_rank(codes, 2, "weight"), taps);
  const Expr outputs = codes.shape(0);

  const bool is_transposed = call.given("output_padding");
  const Value real = reshape(real_rows(call, codes, kInt8, x.dtype()),
                             {groups, outputs / groups, size[0], size[1], inputs});
  const Value weight =
      is_transposed ? reshape(permute(real, {0, 4, 1, 2, 3}),
                              {x.shape(1), outputs / groups, size[0], size[1]})
                    : reshape(permute(real, {0, 1, 4, 2, 3}), {outputs, inputs, size[0], size[1]});
  const std::optional<Value> bias = bias_for(call, outputs);
  return invoke(call.graph, "convolution",
                {{x},
                 {weight},
                 bias ? Bound{*bias} : Bound(),
                 call["stride"],
                 call["padding"],
                 call["dilation"],
                 {is_transposed},
                 is_transposed ? call["output_padding"] : Bound{int64_t{0}},
                 {groups}})[0];
}

Value embedding_of_int4_groups(const Call& call) {
  const Value bytes = of_rank(call.tensor("weight"), 2, "weight");
  const Value scales = call.tensor("scales");
  const FirstCode first =
      call.flag("is_linear_weight") ? FirstCode::InLowBits : FirstCode::InHighBits;
  const Expr columns = (scales.rank() < 2 ? 1 : scales.shape(1)) * call.size("group_size");
  const Value table =
      dequantize_rows(unpack_codes(bytes, 4, first, columns), scales, {}, kInt4, DType::Float32);
  return cast(take(table, 0, call.tensor("indices")), call.dtype("dtype", DType::Float32));
}

}  // namespace

void define_executorch_vulkan_quantized(Table& table) {
  using C = const Call&;
  constexpr std::string_view kInput = "input input_scale input_zero_point";
  constexpr std::string_view kOutput = "output_scale output_zero_point";
  const std::string product = fmt::format("{} weight sums scales", kInput);

  table.define(":et_vk.linear_qcs4w.default", "input weight scales", linear_of_int4_rows);
  table.define(":et_vk.linear_q4gsw.default", "input weight scales group_size bias=None",
               [](C call) { return linear_of_int4_groups(call, call.tensor("input")); });
  table.define(":et_vk.linear_dq8ca_q4gsw.default", product + " group_size bias=None",
               linear_of_int8_tokens);
  table.define(":et_vk.linear_q8ta_q8csw.default", product + " bias=None", linear_of_int8);
  table.define(":et_vk.q8ta_linear.default :et_vk.q8ta_linear_gemv.default",
               fmt::format("{} {} bias=None activation='none'", product, kOutput),
               [](C call) { return output_codes(call, linear_of_int8(call)); });

  // The names that start with the operation are those of ExecuTorch 1.0 and 1.1.
  constexpr std::string_view kWindow = "bias kernel_size stride padding";
  const auto convolve = [](C call) { return output_codes(call, convolution_of_int8(call)); };
  table.define(
      ":et_vk.q8ta_conv2d.default :et_vk.q8ta_conv2d_pw.default :et_vk.q8ta_conv2d_dw.default "
      ":et_vk.conv2d_q8ta_q8csw_q8to.default :et_vk.conv2d_q8ta_q8csw_q8to_dw.default",
      fmt::format("{} {} {} dilation groups activation='none'", product, kOutput, kWindow),
      convolve);
  table.define(
      ":et_vk.q8ta_conv2d_transposed.default",
      fmt::format("{} {} {} output_padding dilation groups activation", product, kOutput, kWindow),
      convolve);
  table.define(":et_vk.conv2d_q8ta_q8csw.default",
               fmt::format("{} {} dilation groups", product, kWindow), convolution_of_int8);

  table.define(":et_vk.q8ta_add.default :et_vk.add_q8ta_q8ta_q8to.default",
               fmt::format("a b a_scale a_zero_point b_scale b_zero_point {} alpha", kOutput),
               [](C call) {
                 return output_codes(call, real_argument(call, "a") +
                                               real_argument(call, "b") * call.real("alpha"));
               });
  table.define(":et_vk.q8ta_relu.default", fmt::format("{} {}", kInput, kOutput),
               [](C call) { return output_codes(call, maximum(real_argument(call, "input"), 0)); });
  table.define(":et_vk.q8ta_pixel_shuffle.default",
               fmt::format("{} output_inverse_scale output_zero_point factor", kInput), [](C call) {
                 const Value shuffled = invoke(call.graph, "pixel_shuffle",
                                               {{real_argument(call, "input")}, call["factor"]})[0];
                 return output_codes(call, shuffled,
                                     1 / call.operand("output_inverse_scale", DType::Float32));
               });
  table.define(":et_vk.embedding_q4gsw.default",
               "weight scales group_size indices is_linear_weight=False dtype=None",
               embedding_of_int4_groups);
}

}  // namespace pumice::ops
