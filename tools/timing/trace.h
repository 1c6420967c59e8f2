// One call in the Trace Event format, which Perfetto opens.
#pragma once

#include "tools/timing/breakdown.h"
#include "tools/timing/profile_report.h"

namespace pumice::perf {

struct TraceEvent {
  std::string name;
  std::optional<std::string> cat;
  std::string ph;
  int pid = 1, tid = 0;
  std::optional<double> ts, dur;
  std::variant<std::map<std::string, std::string>, WorkLabel> args;
  PUMICE_FIELDS(name, cat, ph, pid, tid, ts, dur, args)
};

struct Trace {
  int format_version = kProfileVersion;
  std::string displayTimeUnit = "ns";
  std::vector<TraceEvent> traceEvents;
  PUMICE_FIELDS(format_version, displayTimeUnit, traceEvents)
};

/// `call` must have taken the steps that `breakdown` is of.
Trace trace_of(const TimedCall& call, const Breakdown& breakdown, const ProfileReport& report);

}  // namespace pumice::perf
