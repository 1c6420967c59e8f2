#pragma once

#include <cstddef>
#include <cstdint>

namespace pumice {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr size_t hash_combine(size_t seed, size_t value) {
  const size_t mixed = (seed ^ (value + 0x9e3779b97f4a7c15U)) * 0xff51afd7ed558ccdU;
  return mixed ^ (mixed >> 32);
}

}  // namespace pumice
