// A plain float32 sum of n like terms is off by about 4e-9 n, so a deep product is summed in runs.
#pragma once

#include <cstdint>

namespace pumice {

constexpr int64_t kDeepestPlainProduct = 1 << 15;
constexpr int64_t kProductRun = 1 << 12;

}  // namespace pumice
