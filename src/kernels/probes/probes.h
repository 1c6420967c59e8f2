// Shaders that test what Vulkan does not promise. Each has one buffer of words.
#pragma once

#include "device/shader.h"
#include "ir/dtype.h"

namespace pumice {

/// One subgroup writes 32 words, which are all 1 if the matrix_registers tier can be used with
/// such operands.
Shader fragment_probe_shader(DType operands);

/// Each workgroup replaces one float with two copies of it, rounded by packHalf2x16.
Shader halves_probe_shader();

}  // namespace pumice
