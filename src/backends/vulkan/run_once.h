#pragma once

#include <vector>

#include "backends/vulkan/adapter.h"
#include "device/shader.h"

namespace pumice::vulkan {

using Words = std::vector<uint32_t>;

/// What `shader` leaves in its one buffer, which holds `words` at first.
Words run_once(const Adapter& adapter, const Shader& shader, size_t workgroups, Words words);

}  // namespace pumice::vulkan
