#include "kernels/products/fragments.h"

namespace pumice::templates {

std::vector<Tile> divisions(const DeviceProfile& profile,
                            std::initializer_list<int> column_counts) {
  std::vector<Tile> tiles;
  for (const int rows : {1, 2, 4, 8}) {
    for (const int columns : column_counts) {
      for (const int depth : {1, 2, 3, 4, 6, 7, 8, 12, 16}) {
        const int threads = rows * columns * depth * kUnitThreads;
        if (threads > std::min<int64_t>(kMostFragmentThreads, profile.limits.workgroup_invocations))
          continue;
        tiles.push_back({.threads = threads,
                         .depth = depth * kUnitDepth,
                         .row_units = rows,
                         .column_units = columns,
                         .depth_units = depth,
                         .in_fragments = true});
      }
    }
  }
  return tiles;
}

}  // namespace pumice::templates
