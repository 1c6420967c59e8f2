#include "tools/check/tile_timer.h"

#include <algorithm>
#include <chrono>

#include "compiler/specialize.h"
#include "runtime/inputs.h"

namespace pumice::reports {

std::map<Problem, std::vector<int>> kernels_by_problem(const Executable& executable,
                                                       const Sizes& sizes) {
  const Sizes bucket = bucket_of(executable, sizes);
  std::map<Problem, std::vector<int>> kernels;
  for (const int index : executable.schedule.running_order(sizes))
    kernels[problem_of(executable.schedule.kernels[index], bucket)].push_back(index);
  return kernels;
}

double total_time(const KernelTimes& times, const std::vector<int>& kernels) {
  double total = 0;
  for (const int kernel : kernels) total += times.at(kernel);
  return total;
}

TileTimer::TileTimer(Session& session, std::span<const Array> inputs)
    : session_(session), inputs_(inputs), tolerance_(tolerance_of(session.executable())) {
  // This comes first, so that any kernel that these sizes reject is replaced.
  const Effects first = call_afresh();
  if (!session.gpu()) fail("nothing runs on a GPU, so there is nothing to tune");
  reference_ = Reference(executable(), inputs, session.seed()).call();
  if (const Verdict verdict = judge(first); !verdict.passed())
    fail("even before tuning, {}. See `pumice check`", verdict.objections()[0]);
  sizes_ = session.gpu()->planned_sizes();
  initial_ = session.tiles_of(executable(), sizes_);
}

std::optional<KernelTimes> TileTimer::measure(const std::vector<Tile>& tiles,
                                              vulkan::Timing timing) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRuns = 7;
  // A GPU slows down while shaders compile.
  constexpr auto kWarmUp = std::chrono::milliseconds(30);
  std::map<int, std::vector<double>> samples;
  const auto collect = [&](const Inspection& call) {
    KernelTimes totals;
    for (const auto& [kernel, start, end] : call.gpu->times()) totals[kernel] += end - start;
    for (const auto& [kernel, total] : totals) samples[kernel].push_back(total);
  };
  const Instrumentation how{.timing = timing, .tiles = tiles};
  try {
    call_afresh(how);
  } catch (const KernelsRejected&) {
    return std::nullopt;
  } catch (const HalfOverflow&) {
    return std::nullopt;  // The initial tiles did not, so one of these is wrong.
  }
  for (const auto end = Clock::now() + kWarmUp; Clock::now() < end;) call_afresh(how);
  for (int run = 0; run < kRuns; ++run) {
    if (!judge(call_afresh(how, collect)).passed()) return std::nullopt;
  }
  KernelTimes medians;
  for (auto& [kernel, times] : samples) {
    std::ranges::sort(times);
    medians[kernel] = times[times.size() / 2];
  }
  return medians;
}

Effects TileTimer::call_afresh(const Instrumentation& how, const Inspector& inspect) {
  session_.reset();
  return call_on_copies(session_, inputs_, how, inspect);
}

Verdict TileTimer::judge(const Effects& effects) const {
  Examiner examiner(tolerance_);
  examiner.compare(effects, reference_, "the CPU's");
  return examiner.verdict();
}

}  // namespace pumice::reports
