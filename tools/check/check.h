#pragma once

#include "runtime/session.h"
#include "tools/check/check_report.h"
#include "tools/check/verdict.h"

namespace pumice::reports {

struct CheckRequest {
  std::vector<Array> inputs;
  /// The user's own value for each output, or none.
  std::vector<Array> expected;
  /// How many more times to run, to catch results that vary.
  int repeats = 0;
};

struct Check {
  CheckReport report;
  Verdict verdict;
};

/// Compares the session with the CPU on the primitives before any rewrite: its outputs, the inputs
/// that it writes to, its state, and every value that a kernel stores. Resets the session's state.
/// Throws if the CPU could only be compared with itself.
Check check(Session& session, const CheckRequest& request);

}  // namespace pumice::reports
