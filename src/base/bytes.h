#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace pumice {

/// Memory, and whatever keeps it alive.
struct Bytes {
  std::span<std::byte> data;
  std::shared_ptr<void> owner;

  /// Uninitialised, and aligned for any element. It has no owner if there is not that much memory.
  static Bytes try_allocate(size_t size);
  /// The same, but it fails.
  static Bytes allocate(size_t size);
  /// The same, from a multiple of `alignment`, which is a power of two.
  static Bytes allocate(size_t size, size_t alignment);
  /// The same, filled with zeros. The system gives a large block each page as it is first written.
  static Bytes zeros(size_t size);

  std::string_view text() const {
    return {reinterpret_cast<const char*>(data.data()), data.size()};
  }
};

/// For telling whether weights have changed. MSVC's `std::hash` takes a byte at a time.
uint64_t checksum_of(std::string_view bytes);

/// The whole of a file, in memory of its own. A model's files are read through its Source.
Bytes read_file(const std::filesystem::path& path);

}  // namespace pumice
