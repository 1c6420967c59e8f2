#pragma once

#include <string>

#include "compiler/schedule/schedule.h"
#include "kernels/tiles.h"

namespace pumice {

/// GLSL, and what its pipeline needs. Nothing from a model file is in it but numbers.
struct Shader {
  std::string source;
  int bindings = 0;
  int push_constant_bytes = 0;
  int subgroup_size = 0;  // 0 if any will do
  bool uses_matrix_units = false;
};

/// With `is_wide`, it computes with sizes in 64 bits.
Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile, bool is_wide);

/// One subgroup writes 32 words, which are all 1 if the matrix_registers tier can be used.
Shader fragment_probe_shader();

}  // namespace pumice
