// Tiles for products with few rows. What counts is that every core has many loads in flight.
#include <algorithm>
#include <cmath>

#include "kernels/product_tiles.h"

namespace pumice {

std::vector<Tile> matrix_vector_tiles(const Product& p, const DeviceProfile& profile) {
  constexpr int kColumns = 8;  // for each team of threads
  constexpr double kLanesPerCore = 6144;
  const int64_t vectors = ceil_div(p.depth, p.operand_lanes);
  const int64_t teams = p.batch * ceil_div(p.columns, kColumns);
  const double wanted = std::clamp(kLanesPerCore / p.operand_lanes * profile.cores /
                                       static_cast<double>(std::max<int64_t>(teams, 1)),
                                   32.0, 256.0);
  Ranking ranking(profile);
  for (int threads = 64; threads <= std::min<int64_t>(512, profile.limits.workgroup_invocations);
       threads *= 2) {
    if (p.may_use_subgroups && threads < profile.subgroup_size) continue;
    for (int sharing = kColumns;
         sharing <= threads && sharing < std::max<int64_t>(2 * vectors, kColumns + 1);
         sharing *= 2) {
      const Tile tile{
          .threads = threads, .columns = threads / sharing * kColumns, .depth_units = sharing};
      for (const int prefetch : {1, 2, 4}) {
        if (prefetch > 1 && int64_t{sharing} * prefetch > vectors) break;
        Tile unrolled = tile;
        unrolled.prefetch = prefetch;
        const double idle = static_cast<double>(round_up(vectors, int64_t{sharing} * prefetch)) /
                            static_cast<double>(std::max<int64_t>(vectors, 1));
        ranking.add(unrolled,
                    std::abs(std::log2(sharing / wanted)) + 2 * idle +
                        0.1 * std::abs(std::log2(threads / 256.0)) + 0.1 * prefetch,
                    prefetch + sharing);
      }
    }
  }
  return std::move(ranking).best_first();
}

}  // namespace pumice
