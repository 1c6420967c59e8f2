// Arithmetic that says when its result does not fit.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

namespace pumice {

constexpr std::optional<int64_t> exact_sum(int64_t a, int64_t b) {
  using Limits = std::numeric_limits<int64_t>;
  if (b > 0 ? a > Limits::max() - b : a < Limits::min() - b) return std::nullopt;
  return a + b;
}

constexpr std::optional<int64_t> exact_product(int64_t a, int64_t b) {
  const auto magnitude = [](int64_t x) { return x < 0 ? 0 - uint64_t(x) : uint64_t(x); };
  const uint64_t x = magnitude(a);
  const uint64_t y = magnitude(b);
  const uint64_t most = (uint64_t{1} << 63) - ((a < 0) == (b < 0) ? 1 : 0);
  // Most factors are small, and need no division.
  if ((x | y) >> 31 != 0 && y != 0 && x > most / y) return std::nullopt;
  return a * b;
}

}  // namespace pumice
