#pragma once

#include "device/shader.h"
#include "kernels/glsl/emitter.h"
#include "kernels/tile.h"

namespace pumice {

Shader generate_shader(const Kernel& kernel, const Tile& tile, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile, const Reach& reach);

/// What every shader starts with: its extensions, its threads and the declarations of `memory`.
std::string shader_preamble(const Kernel& kernel, int threads, const Shader& shader,
                            const glsl::Memory& memory);

}  // namespace pumice
