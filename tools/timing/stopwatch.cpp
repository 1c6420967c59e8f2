#include "tools/timing/stopwatch.h"

#include "backends/cpu/blocks.h"
#include "tools/timing/statistics.h"

namespace pumice::perf {
namespace {

using Clock = CallLog::Clock;
using Kind = Step::Kind;

double microseconds(Clock::duration span) {
  return std::chrono::duration<double, std::micro>(span).count();
}

void add_steps(const CallLog& log, Clock::time_point origin, std::vector<Step>& steps) {
  const auto add = [&](Kind kind, int id, double start, double end) {
    steps.push_back({kind, &log.executable, id, start, std::max(0.0, end - start)});
  };
  for (const auto& [work, id, start, end] : log.entries) {
    if (work != CallLog::Work::Node) continue;
    const Node& node = log.executable.graph[id];
    // The body of a loop has a log of its own.
    if (node.origin.unit == Unit::Cpu && !node.origin.ops.empty() && !node.is<prim::Loop>())
      add(Kind::Cpu, id, microseconds(start - origin), microseconds(end - origin));
  }
  for (const auto& [entry, whole, kernels] : log.submissions()) {
    // The two clocks are lined up where the host sees the device finish.
    const double end = microseconds(entry.end - origin);
    const double shift = end - whole.end;
    add(Kind::Submission, entry.id, microseconds(entry.start - origin), end);
    add(Kind::Partition, entry.id, shift + whole.start, end);
    if (kernels.empty()) continue;
    add(Kind::Upload, entry.id, shift + whole.start, shift + kernels[0].start);
    for (size_t i = 0; i < kernels.size(); ++i) {
      const auto& [kernel, start, stop] = kernels[i];
      if (i > 0) add(Kind::Gap, kernel, shift + kernels[i - 1].end, shift + start);
      add(Kind::Kernel, kernel, shift + start, shift + stop);
    }
    add(Kind::Download, entry.id, shift + kernels.back().end, end);
  }
}

}  // namespace

double TimedCall::time_in(Kind kind) const {
  double total = 0;
  for (const Step& step : steps) total += step.kind == kind ? step.duration : 0;
  return total;
}

Stopwatch::Stopwatch(Session& session, std::span<const Array> inputs)
    : session_(session), inputs_(inputs) {}

TimedCall Stopwatch::call(vulkan::Timing timing) {
  const ops::Lowered& lowered = *session_.executable().lowered;
  if (!lowered.graph.states.empty() || lowered.draws()) session_.reset();
  std::vector<Array> inputs(inputs_.begin(), inputs_.end());
  for (const int position : lowered.mutated_inputs)
    inputs[position] = Array::of(cpu::copy_of(inputs[position]));
  outputs_.clear();

  TimedCall timed;
  Clock::time_point start;
  Clock::duration reading{};  // the timestamps, which is no part of a call
  session_.observe({timing, [&](const CallLog& log) {
                      const Clock::time_point paused = Clock::now();
                      add_steps(log, start, timed.steps);
                      sizes_ = log.sizes;
                      reading += Clock::now() - paused;
                    }});
  start = Clock::now();
  // Asking to inspect refuses empty inputs, whose calls have nothing to time.
  outputs_ = session_.run(inputs, {}, [](const Inspection&) {});
  timed.duration = microseconds(Clock::now() - start - reading);
  return timed;
}

void Stopwatch::warm_up(vulkan::Timing timing, double seconds) {
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  call(timing);
  while (Clock::now() < deadline) call(timing);
}

std::vector<TimedCall> Stopwatch::sample(vulkan::Timing timing, double seconds, size_t least) {
  constexpr size_t kMost = 1000;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  std::vector<TimedCall> calls;
  while (calls.size() < least || (calls.size() < kMost && Clock::now() < deadline))
    calls.push_back(call(timing));
  return calls;
}

TimedCall median_steps(const std::vector<TimedCall>& calls) {
  TimedCall typical = calls.at(0);
  const auto median_of = [&](const auto& duration) {
    std::vector<double> durations;
    for (const TimedCall& call : calls) {
      if (call.steps.size() == typical.steps.size()) durations.push_back(duration(call));
    }
    return median(durations);
  };
  typical.duration = median_of([](const TimedCall& call) { return call.duration; });
  for (size_t i = 0; i < typical.steps.size(); ++i)
    typical.steps[i].duration =
        median_of([&](const TimedCall& call) { return call.steps[i].duration; });
  return typical;
}

}  // namespace pumice::perf
