#pragma once

#include "kernels/products/product.h"

namespace pumice::templates {

std::vector<Tile> staged_matmul_tiles(const Product& p, const DeviceProfile& profile);
/// For the matrix_registers tier.
std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile);

/// How many times a thread of such a tile runs the epilogue, and whether that is then a loop.
int finished_items(const Tile& tile, int lanes);
inline bool rolls_epilogue(int items, int epilogue_length) {
  return items > 2 && epilogue_length > 7;
}

Footprint staged_matmul_footprint(const Product& p, const Tile& tile);
Footprint fragment_matmul_footprint(const Product& p, const Tile& tile);

}  // namespace pumice::templates
