#pragma once

#include <compare>
#include <string>
#include <vector>

#include "kernels/problem.h"

namespace pumice {

/// How a kernel's work is divided. A unit is a subgroup on the matrix units, otherwise a thread.
struct Tile {
  int threads = 128;
  /// What one workgroup computes. In a Rows kernel, `columns` threads share each of `rows` rows.
  int rows = 1;
  int columns = 1;
  /// How much of the depth, or how many keys, one step takes. 0: no shared memory is used.
  int depth = 0;
  /// How the units of a workgroup divide its rows, columns and each step's depth.
  int row_units = 1;
  int column_units = 1;
  int depth_units = 1;
  /// How many steps ahead operands are fetched into registers. A Rows kernel unrolls a loop of
  /// up to this many steps, to the same end.
  int prefetch = 1;
  /// With 2 copies of the operands in shared memory, a step needs one barrier, not two.
  int copies = 1;
  /// The rounds in which sums pass through shared memory to the epilogue.
  int passes = 1;
  /// Operands go straight into the matrix units' registers, and a unit is 32 threads. With 2
  /// copies, a step's registers are filled again as soon as they are used. With 0 passes, each
  /// thread finishes its own sums.
  bool in_fragments = false;

  auto operator<=>(const Tile&) const = default;
};

/// The shape that one unit multiplies at a time.
MatrixShape fragment_of(bool uses_matrix_units, const DeviceProfile& profile);

/// Attention pads each head to a multiple of this.
int attention_head_multiple(const MatrixShape& fragment, int operand_lanes);

/// Every tile that is right for the problem on this device, best first by estimated time.
/// Throws DoesNotFit if there is none.
std::vector<Tile> rank_tiles(const Problem& problem, const DeviceProfile& profile);

/// The number of workgroups, in terms of the sizes.
Expr workgroups_of(const Kernel& kernel, const Tile& tile);

/// In words, how `rank_tiles` finds the first.
std::string rule_name(const Kernel& kernel, const DeviceProfile& profile);

/// Such as "matmul cooperative 64x32x128".
std::string variant_name(const Kernel& kernel, const Tile& tile);

}  // namespace pumice
