// Lists the attention tiles that fit a device, and ranks them by a rough model of one core's time.
#include <algorithm>
#include <cmath>

#include "kernels/product_tiles.h"

namespace pumice {

std::vector<Tile> attention_tiles(const Product& p, const DeviceProfile& profile) {
  const int multiple = attention_head_multiple(p.fragment, p.operand_lanes);
  const int64_t query_vectors = round_up(p.depth, multiple) / p.operand_lanes + 1;
  const int64_t value_vectors = round_up(p.columns, multiple) / p.operand_lanes + 1;
  const auto fits = [&](const Tile& tile) {
    int64_t vectors = tile.rows * query_vectors +
                      tile.depth * std::max(query_vectors, value_vectors) +
                      tile.rows * (tile.depth / p.operand_lanes + 1) + tile.threads / 4;
    if (p.uses_matrix_units)
      vectors += tile.rows * (std::max<int64_t>(tile.depth, round_up(p.columns, multiple)) / 4 + 2);
    return vectors * kVectorBytes <= profile.limits.shared_memory_bytes &&
           tile.threads % p.unit_threads == 0 &&
           tile.threads <= std::min<int64_t>(256, profile.limits.workgroup_invocations);
  };
  const auto cycles = [&](const Tile& tile) {
    const auto per_core =
        static_cast<double>(ceil_div(p.batch * ceil_div(p.rows, tile.rows), profile.cores));
    const auto steps = static_cast<double>(ceil_div(p.keys, tile.depth));
    const double work = static_cast<double>(tile.depth * (p.depth + p.columns)) *
                        (0.1 + tile.rows * (p.uses_matrix_units ? 0.004 : 0.03));
    const double busy =
        per_core * work * std::max(1.0, 256 / (tile.threads * std::min(per_core, 4.0)));
    return steps * (busy + std::ceil(per_core / 4) * 1000);
  };

  Ranking ranking(profile);
  for (int rows = std::max(8, p.fragment.m); rows <= 64; rows *= 2) {
    for (int keys = std::max(16, multiple); keys <= 128; keys *= 2) {
      // This many threads share each query.
      for (int sharing = 2;
           sharing <= std::min(keys / p.operand_lanes, p.uses_matrix_units ? p.unit_threads : 16);
           sharing *= 2) {
        const Tile tile{.threads = rows * sharing, .rows = rows, .columns = sharing, .depth = keys};
        if (fits(tile))
          ranking.add(tile, cycles(tile), 1.0 * keys / sharing + 256.0 * keys / tile.threads);
      }
    }
  }
  return std::move(ranking).best_first();
}

}  // namespace pumice
