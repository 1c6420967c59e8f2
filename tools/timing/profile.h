#pragma once

#include "runtime/session.h"
#include "tools/timing/profile_report.h"
#include "tools/timing/trace.h"

namespace pumice::perf {

struct Profile {
  ProfileReport report;
  Trace trace;  // of one typical call
  TimedPlan plan;
};

/// Samples calls for about `seconds`. Resets the session's state.
Profile profile(Session& session, std::span<const Array> inputs, double seconds,
                bool measure_ceilings_again);

}  // namespace pumice::perf
