#pragma once

#include "tools/gate/suite.h"

namespace pumice::perf {

struct BenchRequest {
  /// "all", a list with commas, or a JSON array. With no architectures, the device at hand.
  std::string models = "all";
  std::string architectures;
  bool counters_only = false;
  /// Nothing is planned for in place of being timed, not even a target that only "all" selects.
  bool requires_device = false;
  /// Compares in spite of other options, inputs or kinds of build.
  bool allows_unlike = false;
  /// 0 for five, and up to ten while they disagree.
  int processes = 0;
  double seconds = 0.2;  // in each process
};

}  // namespace pumice::perf
