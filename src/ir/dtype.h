#pragma once

#include <cstdint>
#include <variant>

#include "pumice/tensor.h"

namespace pumice {

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

/// PyTorch's result type for two tensors.
DType promote(DType a, DType b);

/// One element of any dtype. Booleans are integers.
using Number = std::variant<int64_t, double>;

double as_double(Number number);
/// `number` in the alternative that suits `dtype`, wrapped to its width if an integer.
Number convert(Number number, DType dtype);
/// The extremes of `dtype`; infinite for floats.
Number lowest(DType dtype);
Number highest(DType dtype);

}  // namespace pumice
