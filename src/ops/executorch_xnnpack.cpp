// How XNNPACK puts a result of quantised operands on its grid.
//
// Any rounding is within a step of this. But a code that differs makes others differ in the next
// layer, until the results of a deep network are several steps apart. So these round as it does.
#include <cmath>

#include "ops/codes.h"
#include "ops/executorch.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value nearest_whole(Value x) { return map(MapOp::Round, x); }

Value single(const Call& call, std::string_view name) { return call.operand(name, DType::Float32); }

// `steps` are whole, and count from the zero point.
Value as_result_codes(const Call& call, Value steps) {
  const DType dtype = call.dtype("dtype", DType::Int8);
  const CodeRange range = stated_range(call, dtype);
  const Value levels = steps + call.operand("zero_point", steps.dtype());
  return cast(clamp(levels, static_cast<double>(range.least), static_cast<double>(range.most)),
              dtype);
}

// A sum of products of dequantised values is a whole number of units, but for its rounding. That
// number is what XNNPACK accumulates. Scales for each channel go with the last axis.
Value requantize_products(const Call& call) {
  const Value unit = single(call, "first_scale") * single(call, "second_scale");
  const Value units = nearest_whole(single(call, "self") * (1 / unit));
  return as_result_codes(call, nearest_whole(units * (unit / single(call, "scale"))));
}

// In fixed point, with 21 bits for the larger factor. A difference has a negative second scale.
Value add_codes(const Call& call) {
  constexpr int kFactorBits = 20;
  const auto ratio = [&](std::string_view name) {
    return static_cast<float>(call.real(name)) / static_cast<float>(call.real("scale"));
  };
  const float first = ratio("first_scale");
  const float second = ratio("second_scale");
  const float larger = std::max(std::abs(first), std::abs(second));
  const auto steps = [&](const std::string& name, DType dtype) {
    return call.operand(name, dtype) - call.operand(name + "_zero_point", dtype);
  };
  if (!(larger >= 0x1p-10F && larger < 0x1p8F)) {  // Beyond these, 32 bits would not do.
    return as_result_codes(call, nearest_whole(steps("first", DType::Float32) * first +
                                               steps("second", DType::Float32) * second));
  }
  const int shift = kFactorBits - std::ilogb(larger);
  const auto factor = [&](float real) { return std::nearbyint(std::ldexp(double{real}, shift)); };
  const Value total = steps("first", DType::Int32) * factor(first) +
                      steps("second", DType::Int32) * factor(second) + std::ldexp(0.5, shift);
  return as_result_codes(call, map(MapOp::ShiftRight, total, shift));
}

// Of pictures whose channels are last. Ties are common here, and go to the even code.
Value average_codes(const Call& call) {
  const Value codes = of_rank(single(call, "self"), 4, "input");
  const Value average =
      sum(codes, {1, 2}) * (1 / size_like(codes, codes.shape(1) * codes.shape(2)));
  const Value ratio = single(call, "self_scale") / single(call, "scale");
  const Value shift = single(call, "zero_point") - single(call, "self_zero_point") * ratio;
  return as_result_codes(call, nearest_whole(average * ratio + shift) - single(call, "zero_point"));
}

// How ExecuTorch narrows the float32 scales of older files to the bfloat16 that XNNPACK takes.
Value narrow_scales(const Call& call) {
  constexpr double kAboutHalfAPlace = 1.00389105;
  const Value bits = reinterpret(single(call, "self") * kAboutHalfAPlace, DType::Int32);
  return cast(reinterpret(bits & -0x10000, DType::Float32), DType::BFloat16);
}

}  // namespace

void define_executorch_xnnpack(Table& table) {
  const auto define = [&](std::string_view name, std::string_view operands, const Lowering& lower) {
    table.define(fmt::format(":xnnpack.{}.default", name),
                 fmt::format("{} scale zero_point quant_min quant_max dtype", operands), lower);
  };
  define("requantize", "self first_scale second_scale", requantize_products);
  define("add", "first first_scale first_zero_point second second_scale second_zero_point",
         add_codes);
  define("average", "self self_scale self_zero_point", average_codes);
  table.define(":xnnpack.narrow_scales.default", "self", narrow_scales);
  table.define(":xnnpack.unpack_nibbles.default", "self columns", [](const Call& call) {
    return unpack_codes(call.tensor("self"), 4, FirstCode::InLowBits, call.size("columns"));
  });
}

}  // namespace pumice::ops
