#include "tools/timing/profile.h"

#include <algorithm>

#include "runtime/devices.h"
#include "tools/timing/breakdown.h"
#include "tools/timing/ceilings.h"
#include "tools/timing/identity.h"

namespace pumice::perf {
namespace {

using Item = Breakdown::Item;
using Kind = Step::Kind;
using reports::rounded;
using vulkan::Timing;

double billions_per_second(double amount, double microseconds) {
  return microseconds > 0 ? amount / microseconds / 1e3 : 0;
}

ProfiledTransfer traffic_of(const Item& item, const Breakdown& breakdown) {
  return {breakdown.work_of(item), item.calls, static_cast<int64_t>(item.bytes),
          rounded(billions_per_second(item.bytes, item.time))};
}

// A kernel is bound by whichever ceiling alone would make it take longest.
ProfiledKernel kernel_of(const Item& item, const Breakdown& breakdown, const Ceilings& ceilings) {
  const double peak = item.uses_matrix_units ? ceilings.matrix_gflop_per_s : ceilings.gflop_per_s;
  const double rate = billions_per_second(item.flops, item.time);
  const std::array<std::pair<double, const char*>, 3> floors{
      {{item.calls * ceilings.launch_us, "launch"},
       {item.bytes / ceilings.gb_per_s / 1e3, "memory"},
       {item.flops / peak / 1e3, "arithmetic"}}};
  ProfiledKernel kernel{traffic_of(item, breakdown), item.kernel};
  for (const int op : item.ops) kernel.ops.push_back(breakdown.plan().ops[op].name);
  kernel.gap_us = rounded(item.gap);
  kernel.flops = static_cast<int64_t>(item.flops);
  kernel.gflop_per_s = rounded(rate);
  kernel.bandwidth_share = rounded(billions_per_second(item.bytes, item.time) / ceilings.gb_per_s);
  kernel.arithmetic_share = rounded(rate / peak);
  kernel.bound = std::ranges::max(floors, {}, [](auto& floor) { return floor.first; }).second;
  return kernel;
}

void add_items(const Breakdown& breakdown, const Ceilings& ceilings, ProfileReport& report) {
  for (const Item& item : breakdown.items()) {
    if (item.kind == Kind::Cpu) {
      report.cpu_ops.push_back(breakdown.work_of(item));
    } else if (item.kind == Kind::Kernel) {
      report.kernels.push_back(kernel_of(item, breakdown, ceilings));
    } else if (item.bytes > 0) {
      report.transfers.push_back(traffic_of(item, breakdown));
    }
  }
}

// Totals under one key, slowest first.
class RollUp {
 public:
  explicit RollUp(const char* key) : key_(key) {}

  void add(const std::string& name, double time) {
    TimeTotal& total = totals_.try_emplace(name, TimeTotal{key_, name}).first->second;
    total.time_us += time;
    ++total.ops;
  }
  std::vector<TimeTotal> list() const {
    std::vector<TimeTotal> all;
    for (const auto& [name, total] : totals_) all.push_back(total);
    std::ranges::stable_sort(all, std::greater(), &TimeTotal::time_us);
    for (TimeTotal& total : all) total.time_us = rounded(total.time_us);
    return all;
  }

 private:
  const char* key_;
  std::map<std::string, TimeTotal> totals_;
};

void add_roll_ups(const std::vector<double>& times, TimedPlan& plan, ProfileReport& report) {
  RollUp operators("op");
  RollUp modules("module_path");
  for (size_t i = 0; i < times.size(); ++i) {
    reports::PlannedOp& op = plan.ops[i];
    op.time_us = rounded(times[i]);
    if (times[i] == 0 && op.unit == reports::OpUnit::Folded) continue;
    report.ops.push_back({op, op.unit, op.kernels, *op.time_us});
    operators.add(op.op, times[i]);
    // By the path, since a list of modules encloses its members without being called.
    const std::string& path = op.module_path;
    modules.add("", times[i]);
    for (size_t end = 1; end <= path.size(); ++end) {
      if (end == path.size() || path[end] == '.') modules.add(path.substr(0, end), times[i]);
    }
  }
  report.operators = operators.list();
  report.modules = modules.list();
}

CallTimes summary_of(const TimedCall& plain, const TimedCall& detailed) {
  const double device = plain.time_in(Kind::Partition);
  const double cpu = plain.time_in(Kind::Cpu);
  return {.total_us = rounded(plain.duration),
          .device_us = rounded(device),
          .cpu_us = rounded(cpu),
          .host_us = rounded(std::max(0.0, plain.duration - device - cpu)),
          .kernel_us = rounded(detailed.time_in(Kind::Kernel)),
          .gap_us = rounded(detailed.time_in(Kind::Gap)),
          .transfer_us = rounded(detailed.time_in(Kind::Upload) + detailed.time_in(Kind::Download)),
          .dispatches = std::ranges::count(detailed.steps, Kind::Kernel, &Step::kind)};
}

}  // namespace

Profile profile(Session& session, std::span<const Array> inputs, double seconds,
                bool measure_ceilings_again) {
  constexpr size_t kLeastCalls = 3;
  const Executable& executable = session.executable();
  Stopwatch stopwatch(session, inputs);
  stopwatch.warm_up(Timing::Stages, seconds / 3);
  const TimedCall plain = median_steps(stopwatch.sample(Timing::Stages, seconds / 3, kLeastCalls));
  stopwatch.warm_up(Timing::Kernels, 0);
  std::vector<TimedCall> calls = stopwatch.sample(Timing::Kernels, seconds / 3, kLeastCalls);
  const TimedCall detailed = median_steps(calls);
  const Breakdown breakdown(session, detailed, stopwatch.sizes());

  ProfileReport report{.file = executable.name,
                       .device = device_identity(executable),
                       .precision = breakdown.plan().precision,
                       .calls = calls.size(),
                       .summary = summary_of(plain, detailed)};
  Ceilings ceilings;
  if (executable.uses_gpu) {
    const Options& options = executable.options;
    ceilings = ceilings_of(*choose_adapter(options), options, measure_ceilings_again);
    report.ceilings = ceilings;
    report.ceilings->for_each_field([](std::string_view, double& best) { best = rounded(best); });
  }
  add_items(breakdown, ceilings, report);
  TimedPlan plan{breakdown.plan(), report.summary};
  add_roll_ups(breakdown.op_times(), plan, report);

  // A real call, since medians of steps would not line up.
  std::erase_if(calls, [&](auto& call) { return call.steps.size() != detailed.steps.size(); });
  std::ranges::sort(calls, {}, &TimedCall::duration);
  return {report, trace_of(calls[calls.size() / 2], breakdown, report), plan};
}

}  // namespace pumice::perf
