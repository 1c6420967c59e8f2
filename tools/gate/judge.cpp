#include "tools/gate/judge.h"

#include "base/fail.h"

namespace pumice::perf {
namespace {

using reports::rounded;

constexpr int kComparisonVersion = 1;
// For a whole comparison, and shared equally among its times.
constexpr double kFalseAlarmRate = 0.01;
constexpr size_t kLeastProcesses = 3;
// Processes that disagree widely defeat the test, so noise excuses only so much beyond the margin:
// this ratio if every process is slower, and the next in any case.
constexpr double kMostNoiseInEveryProcess = 1.2;
constexpr double kMostNoise = 2;

const char* verdict_on_time(const Estimate& before, const Estimate& after, double margin,
                            bool is_beyond_noise) {
  const double allowed = 1 + margin;
  const double ratio = after.time() / before.time();
  if (ratio <= allowed) return ratio < 1 / allowed && is_beyond_noise ? "faster" : "unchanged";
  const bool is_always_slower = after.fastest > allowed * before.slowest;
  if (is_beyond_noise || (is_always_slower && ratio > allowed * kMostNoiseInEveryProcess))
    return "slower";
  return ratio > allowed * kMostNoise ? "too_noisy" : "noisy";
}

Json judge_time(const char* name, const Estimate& before, const Estimate& after, double margin,
                double level) {
  const double chance = chance_by_noise(before, after);
  return {{"metric", name},
          {"baseline", rounded(before.time())},
          {"result", rounded(after.time())},
          {"change", rounded(after.time() / before.time() - 1)},
          {"p_value", rounded(chance)},
          {"verdict", verdict_on_time(before, after, margin, chance < level)}};
}

Json judge_counter(const char* name, int64_t before, int64_t after) {
  const double ratio =
      static_cast<double>(after) / static_cast<double>(std::max<int64_t>(before, 1));
  return {{"metric", name},
          {"baseline", before},
          {"result", after},
          {"change", before == 0 ? Json() : Json(rounded(ratio - 1))},
          {"verdict", after == before ? "unchanged" : (after > before ? "worse" : "better")}};
}

// The fewest kernels that make up most of the change in one direction, 1 or -1. They are matched by
// their main op, which outlasts a new tile or a different fusion.
Json blame(const Json& before, const Json& after, int direction) {
  constexpr double kExplained = 0.8;
  constexpr size_t kMostKernels = 8;
  struct Change {
    const Json* kernel = nullptr;
    std::array<double, 2> times{};
    double growth() const { return times[1] - times[0]; }
  };
  std::map<std::pair<std::string, std::string>, Change> by_op;
  for (const int side : {0, 1}) {
    for (const Json& kernel : side == 0 ? before : after) {
      Change& change = by_op[{kernel["module_path"], kernel["name"]}];
      change.kernel = &kernel;
      change.times.at(side) += kernel["time_us"].get<double>();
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
  Json named = Json::array();
  double explained = 0;
  for (const Change& change : changes) {
    if (explained >= kExplained || named.size() == kMostKernels) break;
    explained += change.growth() / total;
    Json& entry = named.emplace_back(*change.kernel);
    entry.erase("time_us");
    entry.update({{"baseline_us", rounded(change.times[0])},
                  {"result_us", rounded(change.times[1])},
                  {"share", rounded(change.growth() / total)}});
  }
  return named;
}

void add_metrics(const Case& held, double level, Json& entry) {
  const Json& model = *held.model;
  for (const TimeMetric& metric : kTimes) {
    if (!held.times.contains(metric.name)) continue;
    entry["metrics"].push_back(judge_time(metric.name, held.times.at(metric.name),
                                          estimate_of(model, metric), held.margin, level));
  }
  for (const char* name : kCounters) {
    if (!held.counters.contains(name)) continue;
    entry["metrics"].push_back(
        judge_counter(name, held.counters.at(name), model["counters"][name]));
  }
  entry["margin"] = held.margin;
}

Json judge_case(const Case& one, double level, Verdict::Question& question) {
  using Kind = Case::Kind;
  const Json& model = *one.model;
  Json entry{{"name", model["name"]},    {"architecture", model["architecture"]},
             {"verdict", "not_judged"},  {"metrics", Json::array()},
             {"kernels", Json::array()}, {"notes", one.notes}};
  const auto approve = [&](const char* verdict) {
    question.approve();
    entry["verdict"] = verdict;
  };
  const auto reject = [&](const char* verdict, const char* how, const std::string& why,
                          Verdict::Status status = Verdict::Status::Failed) {
    question.reject(fmt::format("{}: {}", how, why), status);
    entry["verdict"] = verdict;
    entry["notes"].push_back(why);
  };
  const auto any = [&](const char* verdict) {
    return std::ranges::any_of(entry["metrics"],
                               [&](const Json& metric) { return metric["verdict"] == verdict; });
  };

  if (one.kind == Kind::NotRequested) {
    approve("not_requested");
  } else if (one.kind == Kind::NotRun) {
    reject("not_run", "was not run", "the baseline has it, and the results do not");
  } else if (has_failed(model)) {
    reject("failed", "failed", model["error"]);
  } else if (one.kind == Kind::New) {
    reject("new", "cannot be judged", "it has no baseline. `pumice compare --accept` makes one");
  } else if (one.kind == Kind::First) {
    approve("new");
  } else {
    add_metrics(one, level, entry);
    if (!entry["metrics"].empty())
      approve(any("noisy") ? "noisy" : (any("faster") || any("better") ? "improved" : "unchanged"));
  }
  for (const std::string& gap : one.gaps)
    reject("not_judged", "cannot be judged", gap, one.status_of_gaps);
  if (any("too_noisy")) {
    reject("not_judged", "cannot be judged",
           "it is far past the margin, but its processes disagree. Give `bench` more --processes");
  }
  if (any("slower") || any("worse")) {
    question.reject("regressed");
    entry["verdict"] = "regressed";
  }
  if (!one.kernels.empty() && (any("slower") || any("faster"))) {
    entry["kernels"] =
        blame(one.kernels, model.value("kernels", Json::array()), any("slower") ? 1 : -1);
  }
  return entry;
}

}  // namespace

Comparison judge(const std::vector<Case>& cases) {
  size_t tests = 0;
  for (const Case& one : cases) tests += one.times.size();
  const double level = kFalseAlarmRate / static_cast<double>(std::max<size_t>(tests, 1));
  Verdict verdict;
  Json models = Json::array();
  for (const Case& one : cases)
    models.push_back(judge_case(one, level, verdict.ask(label_of(*one.model))));
  return {{{"format_version", kComparisonVersion},
           {"passed", verdict.passed()},
           {"significance_level", rounded(level)},
           {"models", models}},
          verdict};
}

bool has_time(const Json& model, const TimeMetric& metric) {
  const std::vector<double> medians = process_medians(model, metric);
  return !medians.empty() && std::ranges::min(medians) > 0;
}

Estimate estimate_of(const Json& model, const TimeMetric& metric) {
  const std::vector<double> medians = process_medians(model, metric);
  if (medians.size() < kLeastProcesses) {
    fail("{} was timed in {} process{}, but telling a change from noise takes at least {}",
         label_of(model), medians.size(), medians.size() == 1 ? "" : "es", kLeastProcesses);
  }
  return Estimate::of_processes(medians);
}

}  // namespace pumice::perf
