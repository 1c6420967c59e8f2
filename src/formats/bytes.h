#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace pumice {

/// Read-only memory, and whatever keeps it alive.
struct Bytes {
  std::span<std::byte> data;
  std::shared_ptr<void> owner;

  std::string_view text() const {
    return {reinterpret_cast<const char*>(data.data()), data.size()};
  }
};

Bytes map_file(const std::filesystem::path& path);

/// Writes `parts` end to end, so that the file appears whole or not at all.
void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);

}  // namespace pumice
