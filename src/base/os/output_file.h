// Every file that Pumice writes is written here, from Python too.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "base/os/descriptor.h"

namespace pumice::os {

enum class Purpose : uint8_t {
  /// It keeps the permissions and the owner of the file that it replaces.
  UserFile,
  /// Only its owner can read it.
  Cache,
  /// The same, for content with a checksum, which need not wait for the disk.
  CheckedCache,
};

/// A file that takes its place whole, on `commit`, or else leaves no trace. A link is followed. A
/// pipe or a device, such as /dev/stdout, is written as it is.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, Purpose purpose = Purpose::UserFile);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::initializer_list<std::string_view> parts);
  /// For another library to write through, and to read back from.
  Descriptor::Number descriptor() const { return *descriptor_; }
  /// Does all of `commit` that a full disk can stop, and closes the descriptor.
  void finish();
  void commit();

 private:
  void open_beside_target();
  std::filesystem::path hidden_name() const;

  std::filesystem::path path_;
  Purpose purpose_;
  std::filesystem::path target_;   // empty for a pipe or a device
  std::filesystem::path partial_;  // empty while it has no name
  Descriptor descriptor_;
};

/// Writes `parts` end to end.
void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts,
                Purpose purpose = Purpose::UserFile);

/// Whether what is written there goes out at once, and cannot be read back or taken back.
bool is_pipe_or_device(const std::filesystem::path& path);

/// Fails as writing would, so that no time is spent first. It changes nothing.
void require_writable(const std::filesystem::path& path);

/// Creates `folder`, and any above it, for their owner alone.
void create_private_folder(const std::filesystem::path& folder);

/// A file that grows at its end. It is locked until it is closed, so that processes take turns.
class LogFile {
 public:
  explicit LogFile(std::filesystem::path path);
  /// All of `text`, or none.
  void append(std::string_view text);

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

}  // namespace pumice::os
