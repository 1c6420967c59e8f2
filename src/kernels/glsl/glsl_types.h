// How each dtype is spelt, converted and packed in GLSL.
#pragma once

#include <string>
#include <vector>

#include "ir/primitives.h"

namespace pumice::glsl {

using Texts = std::vector<std::string>;

/// The type that values of `dtype` are computed in.
std::string_view type_name(DType dtype);
std::string literal(Number number, DType dtype);
std::string convert(const std::string& value, DType from, DType to);
/// `op` on operands of `dtype`; for Where, that of the last two.
std::string apply(MapOp op, DType dtype, const Texts& operands);

/// Element number `position` of the 32-bit `words`.
std::string unpack(const Texts& words, int position, DType stored);
/// The words that hold `values` as `stored`. Unused bits are zero.
/// `are_operands` lets the driver choose how halves are rounded.
Texts pack(const Texts& values, DType stored, bool are_operands = false);

}  // namespace pumice::glsl
