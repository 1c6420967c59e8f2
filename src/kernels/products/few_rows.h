#pragma once

#include <cstdint>

namespace pumice::templates {

/// Up to this many rows, a product with weights is bound by reading them, and leaves the matrix
/// units idle.
constexpr int64_t kFewRows = 4;

}  // namespace pumice::templates
