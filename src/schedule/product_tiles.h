// What choosing tiles for matrix products and for attention have in common.
#pragma once

#include <algorithm>

#include "schedule/tiles.h"

namespace pumice {

/// A kernel's extents at given sizes, and the units that work on them.
struct Product {
  Product(const Kernel& kernel, const DeviceProfile& profile, const Sizes& sizes)
      : cooperative(kernel.uses_matrix_units),
        fragment(fragment_of(kernel, profile)),
        unit_threads(cooperative ? profile.subgroup_size : 1),
        lanes(kernel.operand_lanes),
        batch(kernel.batch.evaluate(sizes)),
        rows(kernel.rows.evaluate(sizes)),
        columns(kernel.columns.evaluate(sizes)),
        depth(kernel.depth.evaluate(sizes)),
        keys(kernel.keys.evaluate(sizes)) {}

  bool cooperative;
  MatrixShape fragment;
  int unit_threads;
  int lanes;
  int64_t batch, rows, columns, depth, keys;
};

/// Orders tiles by estimated time or, where compiling is what takes time, by length of code.
class Ranking {
 public:
  explicit Ranking(const DeviceProfile& profile)
      : prefers_short_code_(profile.tuning.slow_compiler) {}

  void add(const Tile& tile, double time, double code_length) {
    entries_.emplace_back(prefers_short_code_ ? code_length : 0, time, tile);
  }

  bool empty() const { return entries_.empty(); }

  std::vector<Tile> best_first() && {
    if (entries_.empty()) fail("no tile fits the device's shared memory");
    std::ranges::sort(entries_);
    std::vector<Tile> tiles;
    for (const auto& entry : entries_) tiles.push_back(std::get<Tile>(entry));
    return tiles;
  }

 private:
  bool prefers_short_code_;
  std::vector<std::tuple<double, double, Tile>> entries_;
};

/// The cost of reading A: 0 for plain rows, 1 for the padded windows of a convolution, and 4 if
/// each lane is read by itself.
int gather_weight(const Kernel& kernel);

std::vector<Tile> matmul_tiles(const Kernel& kernel, const DeviceProfile& profile,
                               const Sizes& sizes);
/// For the matrix_registers tier. The second is empty if a head is too wide for registers.
std::vector<Tile> fragment_matmul_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                        const Sizes& sizes);
std::vector<Tile> fragment_attention_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                           const Sizes& sizes);
std::vector<Tile> matrix_vector_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                      const Sizes& sizes);
std::vector<Tile> attention_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                  const Sizes& sizes);

}  // namespace pumice
