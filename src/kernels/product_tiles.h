// What choosing tiles for matrix products and for attention have in common.
#pragma once

#include <algorithm>

#include "kernels/tiles.h"

namespace pumice {

/// A problem, and the units that work on it.
struct Product : Problem {
  Product(const Problem& problem, const DeviceProfile& profile)
      : Problem(problem),
        fragment(fragment_of(uses_matrix_units, profile)),
        unit_threads(uses_matrix_units ? profile.subgroup_size : 1) {}

  MatrixShape fragment;
  int unit_threads;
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
    if (entries_.empty()) fail<DoesNotFit>("no tile fits the device's shared memory");
    std::ranges::sort(entries_);
    std::vector<Tile> tiles;
    for (const auto& entry : entries_) tiles.push_back(std::get<Tile>(entry));
    return tiles;
  }

 private:
  bool prefers_short_code_;
  std::vector<std::tuple<double, double, Tile>> entries_;
};

std::vector<Tile> matmul_tiles(const Product& p, const DeviceProfile& profile);
/// For the matrix_registers tier. The second is empty if a head is too wide for registers.
std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile);
std::vector<Tile> fragment_attention_tiles(const Product& p, const DeviceProfile& profile);
std::vector<Tile> matrix_vector_tiles(const Product& p, const DeviceProfile& profile);
std::vector<Tile> attention_tiles(const Product& p, const DeviceProfile& profile);

}  // namespace pumice
