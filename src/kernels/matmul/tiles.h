#pragma once

#include "kernels/products/product.h"

namespace pumice::templates {

std::vector<Tile> staged_matmul_tiles(const Product& p, const DeviceProfile& profile);
/// For the matrix_registers tier.
std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile);

Footprint staged_matmul_footprint(const Product& p, const Tile& tile);
Footprint fragment_matmul_footprint(const Product& p, const Tile& tile);

}  // namespace pumice::templates
