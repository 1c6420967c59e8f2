// What a command may write, and where.
#pragma once

#include <filesystem>
#include <list>
#include <string>
#include <vector>

#include "base/os/output_file.h"

namespace pumice::cli {

/// The names that a command gives its files in a folder, as regular expressions.
constexpr const char* kOutputNames = R"(output_(0|[1-9][0-9]*)\.npy)";
constexpr const char* kShaderNames = R"((0|[1-9][0-9]*)\.(comp|spv))";
constexpr const char* kStageNames = R"([0-9]{3,}-[a-z_]+\.txt)";

struct Destination {
  std::string flag;
  std::filesystem::path path;
  /// For a folder. Null for a file.
  const char* names = nullptr;
};

/// Refuses to write over one of `read`, or twice to one place. `read` are arguments as they were
/// given: an input may be NAME=FILE, and a .pte stands for the weights files beside it too.
void require_apart(const std::vector<std::string>& read, const std::vector<Destination>& written);

/// Files that take the place of all those in a folder with `names`, together, on `commit`. So what
/// an earlier model left is not taken for this one's.
class OutputFolder {
 public:
  OutputFolder(std::filesystem::path folder, const char* names)
      : folder_(std::move(folder)), names_(names) {}

  /// It can be written until the next is added.
  os::OutputFile& add(const std::string& name);
  void commit();

 private:
  void create() const;

  std::filesystem::path folder_;
  const char* names_;
  std::vector<std::filesystem::path> paths_;
  std::list<os::OutputFile> files_;
};

}  // namespace pumice::cli
