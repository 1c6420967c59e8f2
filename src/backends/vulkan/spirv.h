#pragma once

#include <cstdint>
#include <vector>

#include "device/shader.h"

namespace pumice::vulkan {

/// Compiles for Vulkan 1.1, or for 1.3 if the shader uses the matrix units. Needs no device.
std::vector<uint32_t> compile_to_spirv(const Shader& shader);

}  // namespace pumice::vulkan
