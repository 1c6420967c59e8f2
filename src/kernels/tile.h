#pragma once

#include <compare>

#include "device/profile.h"

namespace pumice {

/// How a kernel's work is divided. A unit is a subgroup on the matrix units, otherwise a thread.
/// A template leaves the fields that it has no use for as they are.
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
  /// With `in_fragments`: A, or the keys and values, get there by way of shared memory, so that the
  /// units read them from the cache only once. `copies` are then those in shared memory.
  bool shares_operands = false;

  /// In attention: it has one query, and `columns` threads share each key.
  bool is_vector = false;

  auto operator<=>(const Tile&) const = default;
};

/// A compiler moves the loads of an unrolled loop to its start. Where there are no registers to
/// spare for that, inner loops stay rolled.
inline bool has_few_registers(const DeviceProfile& profile) {
  return profile.core.thread_registers <= 128;
}

/// The shape that one unit multiplies at a time.
inline MatrixShape fragment_of(bool uses_matrix_units, int operand_lanes,
                               const DeviceProfile& profile) {
  return uses_matrix_units ? profile.matrix_shapes.at(0)
                           : MatrixShape{1, 4, std::max(operand_lanes, 4)};
}

}  // namespace pumice
