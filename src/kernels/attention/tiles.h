#pragma once

#include "kernels/products/product.h"

namespace pumice::templates {

/// Each head is padded to a multiple of this.
int attention_head_multiple(const MatrixShape& fragment, int operand_lanes);

std::vector<Tile> staged_attention_tiles(const Product& p, const DeviceProfile& profile);
/// For the matrix_registers tier. Empty if a head is too wide for registers.
std::vector<Tile> fragment_attention_tiles(const Product& p, const DeviceProfile& profile);

/// Empty unless there is one query, and a subgroup spans its head.
std::vector<Tile> vector_attention_tiles(const Product& p, const DeviceProfile& profile);

Footprint attention_footprint(const Product& p, const Tile& tile);

}  // namespace pumice::templates
