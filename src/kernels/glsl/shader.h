#pragma once

#include "device/shader.h"
#include "kernels/glsl/emitter.h"
#include "kernels/tile.h"

namespace pumice {

/// With `is_wide`, it computes with sizes in 64 bits.
Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile, bool is_wide);

/// What every shader starts with: its extensions, its threads and the declarations of `memory`.
std::string shader_preamble(const Kernel& kernel, int threads, const Shader& shader,
                            const glsl::Memory& memory);

}  // namespace pumice
