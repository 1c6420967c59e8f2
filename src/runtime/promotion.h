#pragma once

#include "compiler/executable.h"

namespace pumice {

/// The products that one call or load has moved from half precision to float32.
class Promotion {
 public:
  /// The source ops that `executable` is to have in float32, once these products have overflowed.
  std::set<int> adding(const Executable& executable, const std::set<int>& products);
  /// Tells the user of all that were added, if any.
  void warn(const Executable& executable);

 private:
  int rounds_ = 0;
  std::set<std::string> globs_;
  std::set<int> in_no_module_;
};

}  // namespace pumice
