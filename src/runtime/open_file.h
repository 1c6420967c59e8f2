#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "formats/bytes.h"

namespace pumice {

/// A model's file, held open so that it can be followed when its name is removed or reused.
class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path);
  ~OpenFile();
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  /// Weights are read where they lie, so after an overwrite they would be wrong, or a bus error.
  void require_unchanged() const;
  Bytes contents() const;

 private:
  std::pair<int64_t, int64_t> size_and_time() const;

  std::string name_;
  int descriptor_;
  std::pair<int64_t, int64_t> at_load_;
};

}  // namespace pumice
