// An entry is a header, the key, the SPIR-V and the driver's data.
#include "vulkan/disk_cache.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>
#include <sstream>

#include "ir/fail.h"

namespace pumice::vulkan {
namespace {

namespace fs = std::filesystem;

struct Header {
  uint64_t checksum;  // of all that follows the header
  uint64_t spirv_words;
};

fs::path shader_directory() { return cache_directory() / "shaders"; }

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

fs::path path_of(const std::string& key) {
  return shader_directory() / fmt::format("{:016x}.bin", hash_of(key));
}

}  // namespace

fs::path cache_directory() {
  for (const auto& [variable, below] : {std::pair{"PUMICE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "pumice"},
                                        {"HOME", ".cache/pumice"}}) {
    const char* folder = std::getenv(variable);
    if (folder && *folder) return fs::path(folder) / below;
  }
  return "/nonexistent";
}

std::optional<CachedShader> read_cached_shader(const std::string& key) {
  std::ostringstream content;
  content << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  std::string_view rest = content.view();
  Header header{};
  if (rest.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, rest.data(), sizeof(header));
  rest.remove_prefix(sizeof(header));
  if (header.checksum != (hash_of(rest) ^ header.spirv_words) || !rest.starts_with(key) ||
      header.spirv_words > (rest.size() - key.size()) / sizeof(uint32_t)) {
    return std::nullopt;
  }
  rest.remove_prefix(key.size());
  const size_t spirv_bytes = header.spirv_words * sizeof(uint32_t);
  CachedShader shader{std::vector<uint32_t>(header.spirv_words),
                      std::string(rest.substr(spirv_bytes))};
  std::memcpy(shader.spirv.data(), rest.data(), spirv_bytes);
  return shader;
}

void write_cached_shader(const std::string& key, const CachedShader& shader) {
  std::string body = key;
  body.append(reinterpret_cast<const char*>(shader.spirv.data()),
              shader.spirv.size() * sizeof(uint32_t));
  body += shader.pipeline;
  const Header header{hash_of(body) ^ shader.spirv.size(), shader.spirv.size()};

  std::error_code error;
  fs::create_directories(shader_directory(), error);
  const fs::path partial =
      shader_directory() / fmt::format("{:08x}.partial", std::random_device()());
  std::ofstream(partial, std::ios::binary)
          .write(reinterpret_cast<const char*>(&header), sizeof(header))
      << body;
  fs::rename(partial, path_of(key), error);
  if (error) fs::remove(partial, error);
}

void trim_shader_cache(uintmax_t most_bytes) {
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator entry(shader_directory(), error); entry != fs::end(entry);
       entry.increment(error)) {
    entries.emplace_back(entry->last_write_time(error), entry->path());
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t total = 0;
  for (const auto& [time, path] : entries) {
    const uintmax_t bytes = fs::file_size(path, error);
    total += error ? 0 : bytes;
    if (total > most_bytes) fs::remove(path, error);
  }
}

}  // namespace pumice::vulkan
