#include "ir/dtype.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace pumice {

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"bool",    "uint8",   "int8",      "int16",
                              "int32",   "int64",   "float16",   "bfloat16",
                              "float32", "float64", "complex64", "complex128"};
  return kNames.at(static_cast<size_t>(dtype));
}

size_t size_of(DType dtype) {
  constexpr std::array<size_t, 12> kSizes{1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kSizes.at(static_cast<size_t>(dtype));
}

DType promote(DType a, DType b) {
  const auto [narrow, wide] = std::minmax(a, b);
  if (narrow == DType::UInt8 && wide == DType::Int8) return DType::Int16;
  if (narrow == DType::Float16 && wide == DType::BFloat16) return DType::Float32;
  return narrow == DType::Float64 && is_complex(wide) ? DType::Complex128 : wide;
}

double as_double(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

Number convert(Number number, DType dtype) {
  const double real = as_double(number);
  if (is_floating(dtype)) return real;
  if (dtype == DType::Bool) return int64_t{real != 0};
  int64_t integer = std::numeric_limits<int64_t>::min();
  if (const auto* exact = std::get_if<int64_t>(&number)) {
    integer = *exact;
  } else if (std::abs(real) < 0x1p63) {
    integer = static_cast<int64_t>(real);
  }
  switch (dtype) {
    case DType::UInt8: return int64_t{static_cast<uint8_t>(integer)};
    case DType::Int8: return int64_t{static_cast<int8_t>(integer)};
    case DType::Int16: return int64_t{static_cast<int16_t>(integer)};
    case DType::Int32: return int64_t{static_cast<int32_t>(integer)};
    default: return integer;
  }
}

Number highest(DType dtype) {
  if (is_floating(dtype)) return std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool) return int64_t{1};
  if (dtype == DType::UInt8) return int64_t{255};
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
}

Number lowest(DType dtype) {
  if (is_floating(dtype)) return -std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool || dtype == DType::UInt8) return int64_t{0};
  return -std::get<int64_t>(highest(dtype)) - 1;
}

}  // namespace pumice
