#include "ops/codes.h"

#include "ir/encode.h"
#include "ops/functions.h"

namespace pumice::ops {

CodeRange CodeRange::of(DType dtype) {
  // Some operators take whole numbers in a float.
  if (is_floating(dtype) || is_complex(dtype)) dtype = DType::Int32;
  return {std::get<int64_t>(lowest(dtype)), std::get<int64_t>(highest(dtype))};
}

CodeRange stated_range(const Call& call, DType dtype, std::string_view prefix) {
  const auto end = [&](std::string_view name, int64_t otherwise) {
    const std::string argument = fmt::format("{}{}", prefix, name);
    return call.given(argument) && !call[argument].as<Value>() ? call.integer(argument) : otherwise;
  };
  const CodeRange whole = CodeRange::of(dtype);
  const CodeRange range{end("quant_min", whole.least), end("quant_max", whole.most)};
  if (range.least > range.most) fail("its quant_min must not be above its quant_max");
  return range;
}

Value dequantize(Value codes, Value scale, const std::optional<Value>& zero_point, CodeRange range,
                 DType dtype) {
  if (!is_floating(dtype)) fail("it must dequantise to a float, not to {}", name_of(dtype));
  Value steps = cast(bounded(codes, range.least, range.most), dtype);
  if (zero_point) steps = steps - cast(*zero_point, dtype);
  return steps * cast(scale, dtype);
}

Value dequantize_rows(Value codes, Value scales, const std::optional<Value>& zero_points,
                      CodeRange range, DType dtype) {
  const Expr rows = of_rank(codes, 2, "weight").shape(0);
  const Expr groups = scales.rank() < 2 ? 1 : scales.shape(1);
  if (!groups.is_constant() || groups.offset() < 1) fail("each row must have a scale");
  require_equal(*codes.graph, codes.shape(1) / groups * groups, codes.shape(1),
                "a row and its whole groups");
  const auto for_groups = [&](Value parameter) { return reshape(parameter, {rows, groups, 1}); };
  const Value grouped = reshape(codes, {rows, groups, codes.shape(1) / groups});
  const auto zeros = zero_points ? std::optional(for_groups(*zero_points)) : std::nullopt;
  return reshape(dequantize(grouped, for_groups(scales), zeros, range, dtype), codes.shape());
}

Value quantize(Value x, Value scale, Value zero_point, CodeRange range) {
  const Value steps = map(MapOp::Round, x * cast(1 / scale, x.dtype()));
  return clamp(steps + cast(zero_point, x.dtype()), static_cast<double>(range.least),
               static_cast<double>(range.most));
}

Value unpack_codes(Value bytes, int bits, FirstCode first, const Expr& columns) {
  if (size_of(of_rank(bytes, 2, "weight").dtype()) != 1 || bytes.dtype() == DType::Bool)
    fail("its packed weight must be bytes");
  const int to_a_byte = 8 / bits;
  bytes.graph->require(less(columns, bytes.shape(1) * to_a_byte + 1), "a code for each weight");
  const Expr place = Expr::index(0, columns) % to_a_byte;
  const Expr shift = (first == FirstCode::InLowBits ? place : to_a_byte - 1 - place) * bits;
  const Value holders = remap_axis(cast(bytes, DType::UInt8), 1, columns,
                                   [&](const Expr& column) { return column / to_a_byte; });
  const Value fields =
      map(MapOp::ShiftRight, holders, iota(*bytes.graph, {columns}, shift, DType::UInt8)) &
      ((1 << bits) - 1);
  return cast(fields, DType::Int8) - (1 << (bits - 1));
}

}  // namespace pumice::ops
