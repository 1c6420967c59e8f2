#pragma once

#include "kernels/products/product.h"

namespace pumice::templates {

std::vector<Tile> matrix_vector_tiles(const Product& p, const DeviceProfile& profile);
double matrix_vector_registers(const Problem& p, const Tile& tile);
/// The most shared memory that a tile on the matrix units takes. It holds the row.
int64_t coded_row_bytes(int64_t depth);

}  // namespace pumice::templates
