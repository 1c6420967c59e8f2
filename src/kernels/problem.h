#pragma once

#include <compare>
#include <string>

#include "kernels/kernel.h"

namespace pumice {

/// All that choosing a tile may know of a kernel. Choices are kept and tuned by it too, so two
/// kernels share a tile only if nothing that ranked it tells them apart.
struct Problem {
  Kernel::Template kind;
  int64_t batch, rows, columns, depth, keys;
  int lanes;
  int operand_lanes;
  bool lanes_in_columns;
  bool uses_matrix_units;
  /// Whether it may load operands straight into the matrix units' registers.
  bool may_use_fragments;
  bool may_use_subgroups;
  /// Of a Matmul, the cost of reading A: 0 for plain rows, 1 for the padded windows of a
  /// convolution, and 4 if each lane is read by itself.
  int gathers;
  /// Of a Matmul, how many scalars it has beyond those of a plain product.
  int epilogue;
  /// Of a Rows kernel: whether it has no columns at any size, and whether it reads each row twice.
  bool is_elementwise;
  bool is_reread;

  auto operator<=>(const Problem&) const = default;
};

Problem problem_of(const Kernel& kernel, const Sizes& sizes);

/// Its key in a tuning file: "matmul cooperative 1x128x768x3072x1 gathers 0; lanes 8 ...".
/// What comes before the semicolon is a key too, for every problem whose name starts with it.
std::string name_of(const Problem& problem);

}  // namespace pumice
