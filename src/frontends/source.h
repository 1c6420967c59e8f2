#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/blob.h"

namespace pumice {

/// All the bytes that one load reads: the model, and any weights files beside it. Readers get them
/// only from here, so a model stays what it was loaded from, and a copy of its Source is complete.
class Source {
 public:
  struct File {
    std::filesystem::path path;
    Blob bytes;
  };

  explicit Source(const std::filesystem::path& model);
  /// A model that lies in no folder, followed by its weights files. Their paths are only names.
  explicit Source(std::vector<File> files) : files_(std::move(files)), has_folder_(false) {}

  /// From a copy of a model's file.
  static Source copy_of(std::span<const std::byte> contents);

  /// The model comes first.
  const std::vector<File>& files() const { return files_; }
  const File& model() const { return files_.front(); }

  /// If so, its neighbours may be another model's.
  bool has_folder() const { return has_folder_; }
  /// What lies beside the model and has this extension, in order of name.
  std::vector<std::filesystem::path> neighbours(std::string_view extension) const;
  /// A neighbour, to be looked at.
  Blob open(const std::filesystem::path& path) const;
  /// The same, but it is one of `files` from then on.
  Blob add(const std::filesystem::path& path);

  /// Ends the load. See `Blob::settle`.
  void settle() const;

 private:
  std::vector<File> files_;
  bool has_folder_ = true;
};

}  // namespace pumice
