#pragma once

#include "kernels/products/product.h"

namespace pumice::templates {

std::vector<Tile> staged_matmul_tiles(const Product& p, const DeviceProfile& profile);
/// For the matrix_registers tier.
std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile);

}  // namespace pumice::templates
