#include "tools/timing/profile.h"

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

constexpr int kProfileVersion = 1;

double billions_per_second(double amount, double microseconds) {
  return microseconds > 0 ? amount / microseconds / 1e3 : 0;
}

// A kernel is bound by whichever ceiling alone would make it take longest.
Json roofline_of(const Item& kernel, const Ceilings& ceilings) {
  const double peak = kernel.uses_matrix_units ? ceilings.matrix_gflop_per_s : ceilings.gflop_per_s;
  const double bandwidth = billions_per_second(kernel.bytes, kernel.time);
  const double rate = billions_per_second(kernel.flops, kernel.time);
  const std::array<std::pair<double, const char*>, 3> floors{
      {{kernel.calls * ceilings.launch_us, "launch"},
       {kernel.bytes / ceilings.gb_per_s / 1e3, "memory"},
       {kernel.flops / peak / 1e3, "arithmetic"}}};
  return {{"gb_per_s", rounded(bandwidth)},
          {"gflop_per_s", rounded(rate)},
          {"bandwidth_share", rounded(bandwidth / ceilings.gb_per_s)},
          {"arithmetic_share", rounded(rate / peak)},
          {"bound", std::ranges::max(floors, {}, [](auto& floor) { return floor.first; }).second}};
}

void add_items(const Breakdown& breakdown, const Ceilings& ceilings, Json& document) {
  for (const char* list : {"kernels", "cpu_ops", "transfers"}) document[list] = Json::array();
  for (const Item& item : breakdown.items()) {
    Json entry = breakdown.describe(item);
    entry["time_us"] = rounded(item.time);
    if (item.kind == Kind::Cpu) {
      document["cpu_ops"].push_back(entry);
      continue;
    }
    entry.update({{"calls", item.calls}, {"bytes", static_cast<int64_t>(item.bytes)}});
    if (item.kind != Kind::Kernel) {
      entry["gb_per_s"] = rounded(billions_per_second(item.bytes, item.time));
      if (item.bytes > 0) document["transfers"].push_back(entry);
      continue;
    }
    entry.update({{"id", item.kernel},
                  {"ops", Json::array()},
                  {"gap_us", rounded(item.gap)},
                  {"flops", static_cast<int64_t>(item.flops)}});
    for (const int op : item.ops) entry["ops"].push_back(breakdown.plan()["ops"][op]["name"]);
    entry.update(roofline_of(item, ceilings));
    document["kernels"].push_back(entry);
  }
}

// Totals under one key, slowest first.
class RollUp {
 public:
  void add(const std::string& name, double time) {
    totals_[name].first += time;
    ++totals_[name].second;
  }
  Json list(const char* key) const {
    std::vector<std::pair<std::string, std::pair<double, int>>> rows(totals_.begin(),
                                                                     totals_.end());
    std::ranges::stable_sort(rows, std::greater(), [](auto& row) { return row.second.first; });
    Json entries = Json::array();
    for (const auto& [name, total] : rows)
      entries.push_back({{key, name}, {"ops", total.second}, {"time_us", rounded(total.first)}});
    return entries;
  }

 private:
  std::map<std::string, std::pair<double, int>> totals_;
};

void add_roll_ups(const SourceProgram& program, const std::vector<double>& times, Json& plan,
                  Json& document) {
  RollUp operators;
  RollUp modules;
  document["ops"] = Json::array();
  for (size_t i = 0; i < times.size(); ++i) {
    Json& planned = plan["ops"][i];
    planned["time_us"] = rounded(times[i]);
    if (times[i] == 0 && planned["unit"] == "folded") continue;
    const SourceOp& op = program.ops[i];
    Json entry = reports::identity_of(op);
    for (const char* key : {"unit", "kernels", "time_us"}) entry[key] = planned[key];
    document["ops"].push_back(entry);
    operators.add(op.target, times[i]);
    // By the path, since a list of modules encloses its members without being called.
    const std::string path = entry["module_path"];
    modules.add("", times[i]);
    for (size_t end = 1; end <= path.size(); ++end) {
      if (end == path.size() || path[end] == '.') modules.add(path.substr(0, end), times[i]);
    }
  }
  document["operators"] = operators.list("op");
  document["modules"] = modules.list("module_path");
}

Json summary_of(const TimedCall& plain, const TimedCall& detailed) {
  const double device = plain.time_in(Kind::Partition);
  const double cpu = plain.time_in(Kind::Cpu);
  return {
      {"total_us", rounded(plain.duration)},
      {"device_us", rounded(device)},
      {"cpu_us", rounded(cpu)},
      {"host_us", rounded(std::max(0.0, plain.duration - device - cpu))},
      {"kernel_us", rounded(detailed.time_in(Kind::Kernel))},
      {"gap_us", rounded(detailed.time_in(Kind::Gap))},
      {"transfer_us", rounded(detailed.time_in(Kind::Upload) + detailed.time_in(Kind::Download))},
      {"dispatches", std::ranges::count(detailed.steps, Kind::Kernel, &Step::kind)}};
}

Json trace_of(const TimedCall& call, const Breakdown& breakdown, const Json& document) {
  enum Track : uint8_t { kHost = 1, kDevice };
  Json events = Json::array();
  const auto name = [&](const char* what, Track track, const Json& text) {
    events.push_back(
        {{"name", what}, {"ph", "M"}, {"pid", 1}, {"tid", track}, {"args", {{"name", text}}}});
  };
  name("process_name", kHost, reports::without_folders(document)["file"]);
  name("thread_name", kHost, "Host");
  if (!document["ceilings"].is_null()) name("thread_name", kDevice, document["device"]["name"]);
  for (size_t i = 0; i < call.steps.size(); ++i) {
    const Step& step = call.steps[i];
    const Item* item = breakdown.item_of(i);
    if (!item && step.kind != Kind::Submission) continue;
    const bool is_on_host = !item || step.kind == Kind::Cpu;
    const char* on_device = step.kind == Kind::Kernel ? "kernel" : "transfer";
    // In whole nanoseconds, so that rounding cannot make neighbours overlap.
    const double start = std::round(1e3 * step.start);
    const double end = std::round(1e3 * (step.start + step.duration));
    events.push_back({{"name", item ? item->name : fmt::format("submit and wait {}", step.id)},
                      {"cat", is_on_host ? (item ? "cpu" : "submission") : on_device},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", is_on_host ? kHost : kDevice},
                      {"ts", start / 1e3},
                      {"dur", (end - start) / 1e3},
                      {"args", item ? breakdown.describe(*item) : Json::object()}});
  }
  return {{"format_version", kProfileVersion}, {"displayTimeUnit", "ns"}, {"traceEvents", events}};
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

  Json document{{"format_version", kProfileVersion},
                {"file", executable.name},
                {"device", device_identity(executable)},
                {"precision", breakdown.plan()["precision"]},
                {"calls", calls.size()},
                {"summary", summary_of(plain, detailed)},
                {"ceilings", nullptr}};
  Ceilings ceilings;
  if (executable.uses_gpu) {
    const Options& options = executable.options;
    ceilings = ceilings_of(*choose_adapter(options), options, measure_ceilings_again);
    document["ceilings"] = {{"gb_per_s", rounded(ceilings.gb_per_s)},
                            {"gflop_per_s", rounded(ceilings.gflop_per_s)},
                            {"matrix_gflop_per_s", rounded(ceilings.matrix_gflop_per_s)},
                            {"launch_us", rounded(ceilings.launch_us)}};
  }
  add_items(breakdown, ceilings, document);
  Json plan = breakdown.plan();
  plan["measured"] = document["summary"];
  add_roll_ups(*executable.program, breakdown.op_times(), plan, document);

  // A real call, since medians of steps would not line up.
  std::erase_if(calls, [&](auto& call) { return call.steps.size() != detailed.steps.size(); });
  std::ranges::sort(calls, {}, &TimedCall::duration);
  return {document, trace_of(calls[calls.size() / 2], breakdown, document), plan};
}

}  // namespace pumice::perf
