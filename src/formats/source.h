#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "formats/bytes.h"

namespace pumice {

/// Every file that one load reads: the model, and any weights files beside it. Readers get their
/// bytes only from here, so whatever checks or copies a Source covers all that a model needs.
class Source {
 public:
  struct File {
    std::filesystem::path path;
    Bytes bytes;
  };

  explicit Source(const std::filesystem::path& model);

  /// The model comes first. The bytes outlive a name that is removed or reused.
  const std::vector<File>& files() const { return files_; }
  const File& model() const { return files_.front(); }

  /// What lies in the model's folder and has this extension, in order of name.
  std::vector<std::filesystem::path> neighbours(std::string_view extension) const;
  /// Maps a file, which is one of `files` from then on.
  Bytes add(const std::filesystem::path& path);

  /// Weights are read where they lie, so after an overwrite they would be wrong, or a bus error.
  void require_unchanged() const;

 private:
  std::vector<File> files_;
  std::vector<OpenFile> watched_;
};

}  // namespace pumice
