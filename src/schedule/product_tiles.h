#pragma once

#include "schedule/tiles.h"

namespace pumice {

std::vector<Tile> matmul_tiles(const Kernel& kernel, const DeviceProfile& profile,
                               const Sizes& sizes);
std::vector<Tile> attention_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                  const Sizes& sizes);

}  // namespace pumice
