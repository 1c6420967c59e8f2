#pragma once

#include "kernels/glsl/emitter.h"
#include "kernels/tile.h"

namespace pumice::glsl {

bool rows_use_subgroups(const Kernel& kernel, const Tile& tile);

/// The shared memory and `main` of a Rows kernel.
std::string generate_rows(const Kernel& kernel, const Tile& tile, int subgroup_size,
                          Memory& memory);

}  // namespace pumice::glsl
