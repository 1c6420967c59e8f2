#pragma once

#include "kernels/glsl/emitter.h"
#include "kernels/tile.h"

namespace pumice::glsl {

constexpr int kShortRow = 32;
/// The loads of an unrolled loop all come first. Few registers hold those of a 3 by 3 window.
inline int most_unrolled_columns(const DeviceProfile& profile) {
  if (profile.tuning.slow_compiler) return 1;
  return has_few_registers(profile) ? 9 : kShortRow;
}

bool rows_use_subgroups(const Kernel& kernel, const Tile& tile);

/// The shared memory and `main` of a Rows kernel.
std::string generate_rows(const Kernel& kernel, const Tile& tile, int subgroup_size,
                          Memory& memory);
/// The same as a function, for another template to call. `row` says which one a thread has, in
/// terms of its `local_row` in the tile. It uses no subgroups.
std::string generate_rows_function(const Kernel& kernel, const Tile& tile,
                                   std::string_view signature, std::string_view row,
                                   Memory& memory);

}  // namespace pumice::glsl
