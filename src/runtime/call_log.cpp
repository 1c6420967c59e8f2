#include "runtime/call_log.h"

#include "runtime/tracy_zones.h"

namespace pumice {

void CallLog::time(Work work, int id, const std::function<void()>& job) {
  const Clock::time_point start = Clock::now();
  tracy_zone(executable, work, id, job);
  entries.push_back({work, id, start, Clock::now()});
}

std::vector<CallLog::Submission> CallLog::submissions() const {
  if (!gpu) return {};
  const auto was_submitted = [&](const Entry& entry) {
    if (entry.work != Work::Stage) return false;
    const Stage& stage = executable.schedule.stages[entry.id];
    return !stage.levels.empty() || !stage.uploads.empty() || !stage.downloads.empty();
  };
  std::vector<Submission> all;
  std::vector<vulkan::Recording::Interval> kernels;
  auto entry = entries.begin();
  for (const vulkan::Recording::Interval& interval : gpu->times()) {
    if (interval.kernel >= 0) {
      kernels.push_back(interval);
      continue;
    }
    entry = std::find_if(entry, entries.end(), was_submitted);
    if (entry == entries.end()) fail("internal error: a stage was timed that did not run");
    all.push_back({*entry++, interval, std::exchange(kernels, {})});
  }
  return all;
}

}  // namespace pumice
