// A program does not record the names of its weights files, so they are found by convention.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "frontends/source.h"

namespace pumice::pte {

/// Bytes, and the file that they are a part of.
struct Located {
  Blob bytes;
  std::filesystem::path path;
};

class WeightsFiles {
 public:
  /// Those that are used are added to `source`.
  explicit WeightsFiles(Source& source) : source_(source) {}

  /// Throws Refusal if no file that is sure to be this program's has the weight.
  Located find(const std::string& key);

 private:
  using Path = std::filesystem::path;
  using Index = std::map<std::string, Blob>;

  void survey();
  Path owner_of(const Path& weights) const;
  bool holds_for(const Path& program, const std::string& key) const;
  std::optional<Path> rival_for(const std::string& key);
  void require_agreement(const std::vector<Path>& paths, const std::string& key) const;
  Path choose(const std::string& key);

  Source& source_;
  bool is_surveyed_ = false;
  std::vector<Path> programs_;  // this one, and those beside it
  std::map<std::string, std::vector<Path>> holders_;
  std::map<Path, std::set<std::string>> needs_;  // of the other programs
  std::map<Path, Index> in_use_;
  std::string faults_;
};

}  // namespace pumice::pte
