#pragma once

#include <optional>
#include <string>

#include "compiler/executable.h"

namespace pumice::reports {

/// How far a result is from its reference.
struct Difference {
  /// |result - reference| / max(|reference|, 1e-6) over the finite elements, or the tolerance that
  /// the worst element needs if that is more. For integers and booleans, the share of elements that
  /// differ.
  double error = 0;
  /// What else is wrong, in words: the shape, values that are far off, or where NaN and infinities
  /// are. Empty if nothing is.
  std::string fault;
  bool is_exact_type = false;
  /// How many elements were compared, and how many of those are finite, or NaN, on both sides.
  int64_t elements = 0;
  int64_t finite_elements = 0;
  int64_t nan_elements = 0;

  bool within(double tolerance) const {
    return fault.empty() && error <= (is_exact_type ? 0 : tolerance);
  }
};

/// Elements that are as in `original` on both sides are left out, so that the part of a cache that
/// nothing wrote neither hides an error nor counts as agreement.
Difference difference(const Array& result, const Array& reference,
                      const std::optional<Array>& original = {});

/// 1e-4, or 1e-2 wherever half precision is in use, or 8e-2 under `bf16`.
double tolerance_of(const Executable& executable);

}  // namespace pumice::reports
