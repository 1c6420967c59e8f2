// The integers that stand for the elements of a quantised tensor.
#pragma once

#include "ops/call.h"

namespace pumice::ops {

/// The least and the greatest code, as the model states them. Weights are stored in so few bits.
struct CodeRange {
  int64_t least;
  int64_t most;

  /// All that `dtype` holds.
  static CodeRange of(DType dtype);
  /// That of signed codes of `bits` bits.
  static constexpr CodeRange of_bits(int bits) {
    return {-(int64_t{1} << (bits - 1)), (int64_t{1} << (bits - 1)) - 1};
  }
};

/// The arguments `PREFIXquant_min` and `PREFIXquant_max`. One that is None or a tensor stands
/// for that end of `dtype`.
CodeRange stated_range(const Call& call, DType dtype, std::string_view prefix = "");

/// (codes - zero_point) * scale, computed in the float `dtype`. The parameters broadcast.
/// Every lowering dequantises through this, so that passes meet one form.
Value dequantize(Value codes, Value scale, const std::optional<Value>& zero_point, CodeRange range,
                 DType dtype);
/// The same for a matrix whose rows are each cut into as many groups as they have scales.
Value dequantize_rows(Value codes, Value scales, const std::optional<Value>& zero_points,
                      CodeRange range, DType dtype);

/// The nearest codes, still as floats of the dtype of `x`.
Value quantize(Value x, Value scale, Value zero_point, CodeRange range);

enum class FirstCode : uint8_t { InLowBits, InHighBits };
/// The int8 codes of a matrix that has several of `bits` bits to a byte, each offset so as not to
/// be negative. Each row of the result has `columns`, and any further codes are padding.
Value unpack_codes(Value bytes, int bits, FirstCode first, const Expr& columns);

}  // namespace pumice::ops
