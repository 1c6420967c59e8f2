#include "tools/timing/trace.h"

#include <cmath>

namespace pumice::perf {

Trace trace_of(const TimedCall& call, const Breakdown& breakdown, const ProfileReport& report) {
  enum Track : uint8_t { kHost = 1, kDevice };
  std::vector<TraceEvent> events;
  const auto name = [&](const char* what, Track track, const std::string& text) {
    const std::map<std::string, std::string> args{{"name", text}};
    events.push_back({.name = what, .ph = "M", .tid = track, .args = args});
  };
  name("process_name", kHost, reports::without_folder(report.file));
  name("thread_name", kHost, "Host");
  if (report.ceilings) name("thread_name", kDevice, report.device.name);
  for (size_t i = 0; i < call.steps.size(); ++i) {
    const Step& step = call.steps[i];
    const Breakdown::Item* item = breakdown.item_of(i);
    if (!item && step.kind != Step::Kind::Submission) continue;
    const bool is_on_host = !item || step.kind == Step::Kind::Cpu;
    const char* on_device = step.kind == Step::Kind::Kernel ? "kernel" : "transfer";
    // In whole nanoseconds, so that rounding cannot make neighbours overlap.
    const double start = std::round(1e3 * step.start);
    const double end = std::round(1e3 * (step.start + step.duration));
    events.push_back({.name = item ? item->name : fmt::format("submit and wait {}", step.id),
                      .cat = is_on_host ? (item ? "cpu" : "submission") : on_device,
                      .ph = "X",
                      .tid = is_on_host ? kHost : kDevice,
                      .ts = start / 1e3,
                      .dur = (end - start) / 1e3});
    if (item) events.back().args = breakdown.label_of(*item);
  }
  return {.traceEvents = std::move(events)};
}

}  // namespace pumice::perf
