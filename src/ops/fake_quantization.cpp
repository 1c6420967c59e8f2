// Rounding to a grid of codes and back, which quantisation-aware training leaves in a graph.
#include <cmath>

#include "ops/codes.h"
#include "ops/functions.h"
#include "ops/quantized.h"

namespace pumice::ops {
namespace {

// The result, and where it was not clamped. The parameters broadcast against `x`.
Values fake_quantize(Value x, Value scale, Value zero_point, CodeRange range) {
  const Value wide = widen(x);
  const Value steps = wide * cast(1 / scale, wide.dtype());
  const Value shift = cast(zero_point, wide.dtype());
  // A zero point that is a float need not be whole.
  const Value levels = is_floating(zero_point.dtype()) ? map(MapOp::Round, steps + shift)
                                                       : map(MapOp::Round, steps) + shift;
  const Value codes =
      clamp(levels, static_cast<double>(range.least), static_cast<double>(range.most));
  return {cast(dequantize(codes, scale, zero_point, range, wide.dtype()), x.dtype()),
          equals(codes, levels)};
}

// One parameter for the tensor or, if the op has an axis, for each channel.
Value laid_out(const Call& call, Value parameter) {
  if (!call.given("axis")) return reshape(parameter, {});
  const int rank = call.tensor("self").rank();
  if (rank == 0) fail("its input must have an axis of channels");
  return along(of_rank(parameter, 1, "scale and zero point"), call.axis("axis", rank), rank);
}

Values fake_quantize_with(const Call& call, Value zero_point) {
  return fake_quantize(call.tensor("self"), laid_out(call, call.operand("scale", DType::Float32)),
                       laid_out(call, zero_point), stated_range(call, DType::Int32));
}

Values fake_quantize_as_given(const Call& call) {
  const bool keeps_dtype = call.given("axis");
  Values results = fake_quantize_with(
      call, keeps_dtype ? call.tensor("zero_point") : call.operand("zero_point", DType::Int32));
  if (!call.given("enabled")) return results;
  const Value is_enabled = reshape(call.operand("enabled", DType::Int32), {}) >= 1;
  return {where(is_enabled, results[0], call.tensor("self")), results[1] | ~is_enabled};
}

Value fake_quantize_as_learnt(const Call& call) {
  const CodeRange range = stated_range(call, DType::Int32);
  const Value nearest = map(MapOp::Round, call.operand("zero_point", DType::Float32));
  const Value within =
      clamp(nearest, static_cast<double>(range.least), static_cast<double>(range.most));
  return fake_quantize_with(call, cast(within, DType::Int32))[0];
}

// The scale and zero point that PyTorch's observers give to values from `low` to `high`.
std::pair<Value, Value> observed_grid(Value low, Value high, CodeRange range, bool is_symmetric) {
  constexpr double kSmallestScale = 6.1e-5;
  const auto least = static_cast<double>(range.least);
  const auto most = static_cast<double>(range.most);
  low = minimum(low, 0);
  high = maximum(high, 0);
  Value scale = (high - low) / (most - least);
  const Value has_both_signs = (low < 0) & (high > 0);
  if (is_symmetric) {
    const double half = std::floor((most - least) / 2);
    const Value widest = maximum(-low / (half + 1), high / half);
    scale = where(has_both_signs, widest * ((2 * half + 1) / (most - least)), scale);
  }
  scale = where(scale < std::numeric_limits<float>::min(), 0.1, scale);
  // The two ends give the same zero point unless both are 0.
  const Value from_an_end = where(std::abs(least) - low / scale < std::abs(most) + high / scale,
                                  least - low / scale, most - high / scale);
  Value zero_point = clamp(from_an_end, least, most);
  if (is_symmetric) zero_point = where(has_both_signs, (least + most) / 2, zero_point);
  return {maximum(scale, kSmallestScale), map(MapOp::Round, zero_point)};
}

// After its two results come the new running extremes, scale and zero point.
Values observe_and_fake_quantize(const Call& call) {
  const Value x = call.tensor("self");
  const bool is_per_channel = call.flag("per_row_fake_quant");
  const int axis = is_per_channel ? call.axis("ch_axis", x.rank()) : -1;
  const Shape channels{is_per_channel ? x.shape(axis) : 1};
  std::vector<int> others = all_axes(x);
  std::erase(others, axis);
  const auto is_on = [&](std::string_view name) {
    return ~equals(reshape(call.operand(name, DType::Int32), {}), 0);
  };
  const auto state = [&](std::string_view name, DType dtype) {
    if (call.tensor(name).type().size() != channels[0])
      fail("its observer has seen no data. Call the model once before exporting it");
    return reshape(call.operand(name, dtype), channels);
  };
  const auto running = [&](std::string_view name, ReduceOp op) {
    const Value before = state(name, DType::Float32);
    const Value seen = reshape(reduce(op, cast(x, DType::Float32), others), channels);
    const Value moved = before + (seen - before) * call.real("averaging_const");
    return where(is_on("observer_on"), where(is_infinite(before), seen, moved), before);
  };
  const Value low = running("running_min", ReduceOp::Min);
  const Value high = running("running_max", ReduceOp::Max);

  const CodeRange range = stated_range(call, DType::Int32);
  auto [scale, zero_point] = observed_grid(low, high, range, call.flag("symmetric_quant"));
  const Value is_enabled = is_on("fake_quant_on");
  scale = where(is_enabled, scale, state("scale", DType::Float32));
  zero_point = where(is_enabled, cast(zero_point, DType::Int32), state("zero_point", DType::Int32));
  const auto spread = [&](Value parameter) {
    return is_per_channel ? along(parameter, axis, x.rank()) : reshape(parameter, {});
  };
  const Values results = fake_quantize(x, spread(scale), spread(zero_point), range);
  const auto like = [&](std::string_view name, Value next) {
    return reshape(cast(next, call.tensor(name).dtype()), call.tensor(name).shape());
  };
  return {
      where(is_enabled, results[0], x), results[1] | ~is_enabled, like("running_min", low),
      like("running_max", high),        like("scale", scale),     like("zero_point", zero_point)};
}

}  // namespace

void define_fake_quantization(Table& table) {
  constexpr std::string_view kPerTensor = "self scale zero_point quant_min quant_max";
  constexpr std::string_view kPerChannel = "self scale zero_point axis quant_min quant_max";
  const auto without_mask = [](const Call& call) { return fake_quantize_as_given(call)[0]; };
  table.define("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams",
               kPerTensor, without_mask);
  table.define("fake_quantize_per_channel_affine", kPerChannel, without_mask);
  table.define("fake_quantize_per_tensor_affine_cachemask", kPerTensor, fake_quantize_as_given);
  table.define("fake_quantize_per_channel_affine_cachemask", kPerChannel, fake_quantize_as_given);
  table.define("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
               "self scale zero_point enabled quant_min quant_max", fake_quantize_as_given);
  table.define("_fake_quantize_learnable_per_tensor_affine",
               fmt::format("{} grad_factor=1.0", kPerTensor), fake_quantize_as_learnt);
  table.define("_fake_quantize_learnable_per_channel_affine",
               fmt::format("{} grad_factor=1.0", kPerChannel), fake_quantize_as_learnt);
  table.define("_fused_moving_avg_obs_fq_helper_functional",
               "self observer_on fake_quant_on running_min running_max scale zero_point "
               "averaging_const quant_min quant_max ch_axis per_row_fake_quant=False "
               "symmetric_quant=False",
               observe_and_fake_quantize);
}

}  // namespace pumice::ops
