#include "tools/gate/judge.h"

#include <algorithm>

#include "base/fail.h"

namespace pumice::perf {
namespace {

using reports::rounded;

// For a whole comparison, and shared equally among its times.
constexpr double kFalseAlarmRate = 0.01;
constexpr size_t kLeastProcesses = 3;
// Processes that disagree widely defeat the test, so noise excuses only so much beyond the margin:
// this ratio if every process is slower, and the next in any case.
constexpr double kMostNoiseInEveryProcess = 1.2;
constexpr double kMostNoise = 2;

MetricVerdict verdict_on_time(const Estimate& before, const Estimate& after, double margin,
                              bool is_beyond_noise) {
  using enum MetricVerdict;
  const double allowed = 1 + margin;
  const double ratio = after.time() / before.time();
  if (ratio <= allowed) return ratio < 1 / allowed && is_beyond_noise ? Faster : Unchanged;
  const bool is_always_slower = after.fastest > allowed * before.slowest;
  if (is_beyond_noise || (is_always_slower && ratio > allowed * kMostNoiseInEveryProcess))
    return Slower;
  return ratio > allowed * kMostNoise ? TooNoisy : Noisy;
}

JudgedMetric judge_time(const char* name, const Estimate& before, const Estimate& after,
                        double margin, double level) {
  const double chance = chance_by_noise(before, after);
  return {.metric = name,
          .baseline = rounded(before.time()),
          .result = rounded(after.time()),
          .change = rounded(after.time() / before.time() - 1),
          .p_value = rounded(chance),
          .verdict = verdict_on_time(before, after, margin, chance < level)};
}

JudgedMetric judge_counter(std::string_view name, int64_t before, int64_t after) {
  using enum MetricVerdict;
  JudgedMetric judged{.metric = std::string(name),
                      .baseline = before,
                      .result = after,
                      .verdict = after == before ? Unchanged : (after > before ? Worse : Better)};
  if (before != 0)
    judged.change = rounded(static_cast<double>(after) / static_cast<double>(before) - 1);
  return judged;
}

// The fewest kernels that make up most of the change in one direction, 1 or -1. They are matched by
// their main op, which outlasts a new tile or a different fusion.
std::vector<BlamedKernel> blame(const std::vector<TimedWork>& before,
                                const std::vector<TimedWork>& after, int direction) {
  constexpr double kExplained = 0.8;
  constexpr size_t kMostKernels = 8;
  struct Change {
    const WorkLabel* kernel = nullptr;
    std::array<double, 2> times{};
    double growth() const { return times[1] - times[0]; }
  };
  std::map<std::pair<std::string, std::string>, Change> by_op;
  for (const int side : {0, 1}) {
    for (const TimedWork& kernel : side == 0 ? before : after) {
      Change& change = by_op[{kernel.module_path, kernel.name}];
      change.kernel = &kernel;
      change.times.at(side) += kernel.time_us;
    }
  }
  std::vector<Change> changes;
  double total = 0;
  for (const auto& [op, change] : by_op) {
    if (direction * change.growth() <= 0) continue;
    changes.push_back(change);
    total += change.growth();
  }
  std::ranges::stable_sort(changes, std::greater(),
                           [&](auto& change) { return change.growth() / total; });
  std::vector<BlamedKernel> named;
  double explained = 0;
  for (const Change& change : changes) {
    if (explained >= kExplained || named.size() == kMostKernels) break;
    explained += change.growth() / total;
    named.push_back({*change.kernel, rounded(change.times[0]), rounded(change.times[1]),
                     rounded(change.growth() / total)});
  }
  return named;
}

std::vector<JudgedMetric> judge_metrics(const Case& held, double level) {
  std::vector<JudgedMetric> metrics;
  for (const TimeMetric& metric : kTimes) {
    if (!held.times.contains(metric.name)) continue;
    metrics.push_back(judge_time(metric.name, held.times.at(metric.name),
                                 estimate_of(*held.model, metric), held.margin, level));
  }
  for (const auto& [name, amount] : reports::amounts_of(*held.model->counters)) {
    if (held.counters.contains(name))
      metrics.push_back(judge_counter(name, held.counters.at(name), amount));
  }
  return metrics;
}

JudgedModel judge_case(const Case& one, double level, Verdict::Question& question) {
  using Kind = Case::Kind;
  using Metric = MetricVerdict;
  using enum ModelVerdict;
  const ModelResult& model = *one.model;
  JudgedModel entry{model};
  entry.notes = one.notes;
  const auto approve = [&](ModelVerdict verdict) {
    question.approve();
    entry.verdict = verdict;
  };
  const auto reject = [&](ModelVerdict verdict, const char* how, const std::string& why,
                          Verdict::Status status = Verdict::Status::Failed) {
    question.reject(fmt::format("{}: {}", how, why), status);
    entry.verdict = verdict;
    entry.notes.push_back(why);
  };
  const auto any = [&](Metric verdict) {
    return std::ranges::count(entry.metrics, verdict, &JudgedMetric::verdict) != 0;
  };

  if (one.kind == Kind::NotRequested) {
    approve(NotRequested);
  } else if (one.kind == Kind::NotRun) {
    reject(NotRun, "was not run", "the baseline has it, and the results do not");
  } else if (has_failed(model)) {
    reject(Failed, "failed", *model.error);
  } else if (one.kind == Kind::New) {
    reject(New, "cannot be judged", "it has no baseline. `pumice compare --accept` makes one");
  } else if (one.kind == Kind::First) {
    approve(New);
  } else {
    entry.metrics = judge_metrics(one, level);
    entry.margin = one.margin;
    const bool is_better = any(Metric::Faster) || any(Metric::Better);
    if (!entry.metrics.empty())
      approve(any(Metric::Noisy) ? Noisy : (is_better ? Improved : Unchanged));
  }
  for (const std::string& gap : one.gaps)
    reject(NotJudged, "cannot be judged", gap, one.status_of_gaps);
  if (any(Metric::TooNoisy)) {
    reject(NotJudged, "cannot be judged",
           "it is far past the margin, but its processes disagree. Give `bench` more --processes");
  }
  if (any(Metric::Slower) || any(Metric::Worse)) {
    question.reject("regressed");
    entry.verdict = Regressed;
  }
  if (!one.kernels.empty() && (any(Metric::Slower) || any(Metric::Faster))) {
    entry.kernels = blame(one.kernels, model.kernels.value_or(std::vector<TimedWork>()),
                          any(Metric::Slower) ? 1 : -1);
  }
  return entry;
}

}  // namespace

Judgement judge(const std::vector<Case>& cases) {
  size_t tests = 0;
  for (const Case& one : cases) tests += one.times.size();
  const double level = kFalseAlarmRate / static_cast<double>(std::max<size_t>(tests, 1));
  Comparison comparison{.significance_level = rounded(level)};
  Verdict verdict;
  for (const Case& one : cases)
    comparison.models.push_back(judge_case(one, level, verdict.ask(label_of(*one.model))));
  comparison.passed = verdict.passed();
  return {comparison, verdict};
}

bool has_time(const ModelResult& model, const TimeMetric& metric) {
  const std::vector<double> medians = process_medians(model, metric);
  return !medians.empty() && std::ranges::min(medians) > 0;
}

Estimate estimate_of(const ModelResult& model, const TimeMetric& metric) {
  const std::vector<double> medians = process_medians(model, metric);
  if (medians.size() < kLeastProcesses) {
    fail("{} was timed in {} process{}, but telling a change from noise takes at least {}",
         label_of(model), medians.size(), medians.size() == 1 ? "" : "es", kLeastProcesses);
  }
  return Estimate::of_processes(medians);
}

}  // namespace pumice::perf
