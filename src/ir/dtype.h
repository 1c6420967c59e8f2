#pragma once

#include <cstdint>
#include <variant>

#include "pumice/tensor.h"

namespace pumice {

/// No node is complex: a graph holds such a tensor as floats, with a last axis of 2.
constexpr bool is_complex(DType dtype) { return dtype >= DType::Complex64; }
constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16 && !is_complex(dtype); }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

/// That of the two parts of a complex number. Any other dtype is its own.
constexpr DType part_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::Complex64 ? DType::Float32 : DType::Float64;
}
constexpr DType complex_of(DType dtype) {
  return part_of(dtype) == DType::Float64 ? DType::Complex128 : DType::Complex64;
}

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
