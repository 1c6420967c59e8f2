// Compiled shaders, kept between runs. A missing, damaged or read-only cache only costs time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace pumice::vulkan {

struct CachedShader {
  std::vector<uint32_t> spirv;
  std::string pipeline;  // the driver's own cache data
};

/// `key` is all that the entry depends on: the source, the device and the driver.
std::optional<CachedShader> read_cached_shader(const std::string& key);
void write_cached_shader(const std::string& key, const CachedShader& shader);
/// Removes the oldest entries beyond `most_bytes`.
void trim_shader_cache(uintmax_t most_bytes = uintmax_t{256} << 20);

}  // namespace pumice::vulkan
