#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/blob.h"

namespace pumice {

/// A zip file.
class Archive {
 public:
  explicit Archive(Blob file);
  ~Archive();
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;

  std::vector<std::string> names() const;
  size_t size_of(const std::string& name) const;
  /// An entry that is stored and aligned, as PyTorch writes them, is not read yet.
  Blob entry(const std::string& name) const;

 private:
  struct Reader;
  std::unique_ptr<Reader> reader_;
};

}  // namespace pumice
