#pragma once

#include <filesystem>
#include <vector>

#include "base/os/windows/win32.h"

namespace pumice::os {

/// Who may use a new file or folder.
class Access {
 public:
  /// This process's user, and the system.
  static Access user_only();
  /// Those who may use `old`. If there is no such file, the folder decides.
  static Access like(const std::filesystem::path& old);

  SECURITY_ATTRIBUTES* attributes();

 private:
  std::vector<char> descriptor_;
  SECURITY_ATTRIBUTES attributes_ = {};
};

}  // namespace pumice::os
