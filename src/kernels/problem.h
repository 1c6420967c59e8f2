#pragma once

#include <compare>
#include <optional>
#include <string>

#include "kernels/kernel.h"

namespace pumice {

/// All that choosing a tile may know of a kernel. Choices are kept and tuned by it too, so two
/// kernels share a tile only if nothing that ranked it tells them apart.
struct Problem {
  const Template* kind;
  int64_t batch, rows, columns, depth, keys;
  int lanes;
  int operand_lanes;
  bool lanes_in_columns;
  bool uses_matrix_units;
  /// Whether it may load operands straight into the matrix units' registers.
  bool may_use_fragments;
  bool may_use_subgroups;
  bool is_elementwise;

  // The rest are for `Template::describe` to set.
  /// The cost of reading the first operand: 0 for plain rows, 1 for the padded windows of a
  /// convolution, and 4 if each lane is read by itself.
  std::optional<int> gathers;
  /// How many scalars it has beyond those of a plain product.
  int epilogue = 0;
  /// Whether it reads each row twice.
  std::optional<bool> is_reread;
  /// Whether it does so beside a product.
  bool is_beside_product = false;
  /// Whether it turns the codes of low-bit weights into halves, those of two steps at a time.
  bool decodes_halves = false;
  /// Whether it keeps a scale for each row of the tile in shared memory.
  bool normalizes = false;
  /// With a sequel, a tile has all the rows, and keeps results of this size in shared memory.
  int kept_bytes = 0;

  auto operator<=>(const Problem&) const = default;
};

Problem problem_of(const Kernel& kernel, const Sizes& sizes);

/// Its key in a tuning file: "matmul cooperative 1x128x768x3072x1 gathers 0; lanes 8 ...".
/// What comes before the semicolon is a key too, for every problem whose name starts with it.
std::string name_of(const Problem& problem);

}  // namespace pumice
