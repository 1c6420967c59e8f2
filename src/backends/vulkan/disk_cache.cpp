// An entry is a header, the key, the SPIR-V and the driver's data.
#include "backends/vulkan/disk_cache.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "base/cache.h"
#include "base/fail.h"
#include "base/os/output_file.h"

namespace pumice::vulkan {
namespace {

namespace fs = std::filesystem;

struct Header {
  uint64_t checksum;  // of all that follows the header
  uint64_t spirv_words;
};

constexpr std::string_view kKind = "shaders";

uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

fs::path path_of(const std::string& key) {
  return cache_folder(kKind) / fmt::format("{:016x}.bin", hash_of(key));
}

}  // namespace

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

  try {
    prepare_cache_folder(kKind);
    os::write_file(path_of(key), {{reinterpret_cast<const char*>(&header), sizeof(header)}, body},
                   os::Purpose::CheckedCache);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is compiled again next time
  }
}

void trim_shader_cache(uintmax_t most_bytes) {
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator entry(cache_folder(kKind), error); entry != fs::end(entry);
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
