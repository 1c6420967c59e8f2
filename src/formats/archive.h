#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/bytes.h"

namespace pumice {

/// A zip file in memory.
class Archive {
 public:
  explicit Archive(Bytes file);
  ~Archive();
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;

  std::vector<std::string> names() const;
  size_t size_of(const std::string& name) const;
  /// An entry that is stored and aligned, as PyTorch writes them, is not copied.
  Bytes read(const std::string& name) const;

 private:
  struct Reader;
  std::unique_ptr<Reader> reader_;
};

}  // namespace pumice
