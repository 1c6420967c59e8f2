#pragma once

#include <cstddef>
#include <cstdint>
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

/// In memory of its own, aligned for any element.
Bytes copy_of(const Bytes& bytes);

/// A file that is held open, so that it can be followed when its name is removed or reused.
class OpenFile {
 public:
  explicit OpenFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  Bytes map() const;
  /// Since it was opened.
  bool has_changed() const { return stamp() != opened_; }
  /// False once the process has used half of the files that it may have open.
  bool can_stay_open() const;

 private:
  struct Stamp {
    int64_t size = 0;
    int64_t seconds = 0;
    int64_t nanoseconds = 0;
    bool operator==(const Stamp&) const = default;
  };
  Stamp stamp() const;

  std::filesystem::path path_;
  int descriptor_;
  std::shared_ptr<void> closer_;
  Stamp opened_;
};

/// For what is read at once. A model's files are mapped by its Source.
Bytes map_file(const std::filesystem::path& path);

/// Writes `parts` end to end, so that the file appears whole or not at all.
void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);

}  // namespace pumice
