#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "base/os/descriptor.h"

namespace pumice::os {

/// A file that is held open, so that it outlives a name that is removed or reused. It is read and
/// never mapped, since a mapping kills the process that touches it once the file is cut short.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  /// Duplicates a descriptor. `name` is for messages.
  InputFile(Descriptor::Number descriptor, std::filesystem::path name);

  const std::filesystem::path& path() const { return path_; }
  /// When it was opened.
  uint64_t size() const { return opened_.size; }
  /// From any thread. False if the file ends first.
  bool read(uint64_t offset, std::span<std::byte> out) const;
  /// Whether it may have been written to since it was opened.
  bool has_changed() const;
  /// False once the process has used half of the files that it may have open.
  bool can_stay_open() const;

 private:
  struct Stamp {
    uint64_t size = 0;
    uint64_t names = 0;
    std::pair<int64_t, int64_t> modified;
    std::pair<int64_t, int64_t> changed;  // which, unlike `modified`, no program can set back
  };
  static Descriptor open_to_read(const std::filesystem::path& path);
  Stamp stamp() const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  Stamp opened_;
};

}  // namespace pumice::os
