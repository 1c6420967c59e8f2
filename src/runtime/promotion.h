#pragma once

#include "runtime/blueprint.h"

namespace pumice {

/// The products that one call or load has moved from half precision to float32.
class Promotion {
 public:
  /// The adjustments of `blueprint`, with these products in float32 too.
  Adjustments adding(const Blueprint& blueprint, const std::set<int>& products);
  /// Tells the user of all that were added, if any.
  void warn(const Blueprint& blueprint);

 private:
  int rounds_ = 0;
  std::set<std::string> globs_;
  std::set<int> in_no_module_;
};

}  // namespace pumice
