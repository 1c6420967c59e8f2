#include "perf/compare.h"

namespace pumice::perf {
namespace {

using reports::rounded;

constexpr int kFormatVersion = 1;
// For a whole comparison, and shared equally among its times.
constexpr double kFalseAlarmRate = 0.01;
constexpr size_t kLeastProcesses = 3;

// What a model is held to: an earlier result, or a suite's expected values.
struct Reference {
  std::map<std::string, Estimate> times;
  std::map<std::string, int64_t> counters;
  Json kernels = Json::array();
};

struct Pair {
  const Json* model;
  std::optional<Reference> reference;
  std::vector<std::string> notes;
};

Estimate estimate_of(const Json& model, const TimeMetric& metric) {
  const std::vector<double> medians = process_medians(model, metric);
  if (medians.size() < kLeastProcesses) {
    fail("{} was timed in {} process{}, but telling a change from noise takes at least {}",
         label_of(model), medians.size(), medians.size() == 1 ? "" : "es", kLeastProcesses);
  }
  return Estimate::of_processes(medians);
}

const Json* find_model(const Json& results, const Json& like) {
  for (const Json& model : results["models"]) {
    if (model["name"] == like["name"] && model["architecture"] == like["architecture"])
      return &model;
  }
  return nullptr;
}

Json judge_time(const char* name, const Estimate& before, const Estimate& after, double margin,
                double level) {
  const double change = after.time() / before.time() - 1;
  const double chance = chance_by_noise(before, after);
  const char* verdict = "unchanged";
  if (change > margin) verdict = chance < level ? "slower" : "noisy";
  if (1 + change < 1 / (1 + margin) && chance < level) verdict = "faster";
  return {{"metric", name},
          {"baseline", rounded(before.time())},
          {"result", rounded(after.time())},
          {"change", rounded(change)},
          {"p_value", rounded(chance)},
          {"verdict", verdict}};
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

Json blank_entry(const Json& model, const char* verdict) {
  return {{"name", model["name"]},    {"architecture", model["architecture"]},
          {"verdict", verdict},       {"metrics", Json::array()},
          {"kernels", Json::array()}, {"notes", Json::array()}};
}

Json judge(const Pair& pair, std::optional<double> given_margin, double level) {
  const Json& model = *pair.model;
  Json entry = blank_entry(model, has_failed(model) ? "failed" : "new");
  entry["notes"] = has_failed(model) ? Json::array({model["error"]}) : Json(pair.notes);
  if (!pair.reference) return entry;

  const auto& [times, counters, kernels] = *pair.reference;
  const double margin = given_margin.value_or(model["margin"].get<double>());
  Json metrics = Json::array();
  for (const TimeMetric& metric : kTimes) {
    if (!times.contains(metric.name)) continue;
    metrics.push_back(
        judge_time(metric.name, times.at(metric.name), estimate_of(model, metric), margin, level));
  }
  for (const char* name : kCounters) {
    if (counters.contains(name))
      metrics.push_back(judge_counter(name, counters.at(name), model["counters"][name]));
  }
  const auto any = [&](const char* verdict) {
    return std::ranges::any_of(metrics,
                               [&](const Json& metric) { return metric["verdict"] == verdict; });
  };
  entry["verdict"] = any("slower") || any("worse")    ? "regressed"
                     : any("noisy")                   ? "noisy"
                     : any("faster") || any("better") ? "improved"
                                                      : "unchanged";
  if (!kernels.empty() && (any("slower") || any("faster")))
    entry["kernels"] =
        blame(kernels, model.value("kernels", Json::array()), any("slower") ? 1 : -1);
  entry.update({{"metrics", metrics}, {"margin", margin}});
  return entry;
}

Json judge_all(const std::vector<Pair>& pairs, std::optional<double> margin) {
  size_t tests = 0;
  for (const Pair& pair : pairs) tests += pair.reference ? pair.reference->times.size() : 0;
  const double level = kFalseAlarmRate / static_cast<double>(std::max<size_t>(tests, 1));
  Json models = Json::array();
  for (const Pair& pair : pairs) models.push_back(judge(pair, margin, level));
  const bool passed = std::ranges::none_of(models, [](const Json& model) {
    return model["verdict"] == "regressed" || model["verdict"] == "failed";
  });
  return {{"format_version", kFormatVersion},
          {"passed", passed},
          {"significance_level", rounded(level)},
          {"models", models}};
}

[[noreturn]] void refuse_devices(const Json& before, const Json& after, const char* key,
                                 const char* remedy = "") {
  fail(
      "results from different devices cannot be compared: the baseline of {} is from {}, and its "
      "result from {}{}",
      after["name"].get<std::string>(), before["device"].value(key, Json()).dump(),
      after["device"].value(key, Json()).dump(), remedy);
}

Pair pair_up(const Json& before, const Json& after, const CompareOptions& options) {
  const auto differs = [&](const char* key) {
    return before["device"].value(key, Json()) != after["device"].value(key, Json());
  };
  if (differs("name")) refuse_devices(before, after, "name");
  if (differs("uuid") && !options.allows_other_unit)
    refuse_devices(before, after, "uuid", ". They have one name, so --allow-other-unit permits it");
  Pair pair{&after, Reference()};
  if (differs("uuid")) pair.notes.emplace_back("the baseline is from another unit of this device");
  if (differs("driver")) pair.notes.emplace_back("the driver has changed");
  if (before.value("options", Json()) != after.value("options", Json()))
    pair.notes.emplace_back("the options have changed");
  for (const TimeMetric& metric : kTimes) {
    if (before.contains(metric.samples) && after.contains(metric.samples))
      pair.reference->times[metric.name] = estimate_of(before, metric);
  }
  if (before.contains("samples_ms") != after.contains("samples_ms"))
    pair.notes.emplace_back("only one side was timed, so only counters are compared");
  for (const char* name : kCounters) pair.reference->counters[name] = before["counters"][name];
  pair.reference->kernels = before.value("kernels", Json::array());
  return pair;
}

// The expected values that a result has figures for.
std::map<std::string, ExpectedValue> expected_of(const Suite& suite, const Json& model) {
  const auto& expected =
      std::ranges::find(suite.models, model["name"].get<std::string>(), &Benchmark::name)->expected;
  const auto found = expected.find(model["architecture"]);
  if (has_failed(model) || found == expected.end()) return {};
  std::map<std::string, ExpectedValue> values = found->second;
  std::erase_if(values, [&](const auto& value) {
    return !model.contains(value.first) && !model["counters"].contains(value.first);
  });
  return values;
}

Json provenance_of(const Json& results) {
  Json fields;
  for (const char* key : kProvenance) fields[key] = results[key];
  return fields;
}

}  // namespace

Json compare(const Json& baseline, const Json& results, const CompareOptions& options) {
  std::vector<Pair> pairs;
  for (const Json& model : results["models"]) {
    const Json* before = find_model(baseline, model);
    const bool is_comparable = before && !has_failed(*before) && !has_failed(model);
    pairs.push_back(is_comparable ? pair_up(*before, model, options) : Pair{&model});
  }
  Json left_out = Json::array();
  bool shares_a_model = baseline["models"].empty();
  for (const Json& before : baseline["models"]) {
    const Json* namesake = nullptr;  // that has no baseline on its own architecture
    for (const Json& model : results["models"]) {
      if (model["name"] != before["name"]) continue;
      shares_a_model = true;
      if (!has_failed(model) && !find_model(baseline, model)) namesake = &model;
    }
    if (has_failed(before) || find_model(results, before)) continue;
    if (namesake) refuse_devices(before, *namesake, "name");
    left_out.push_back(blank_entry(before, "not_run"));
  }
  if (!shares_a_model) {
    const auto names = [](const Json& document) {
      std::set<std::string> all;
      for (const Json& model : document["models"]) all.insert(model["name"].get<std::string>());
      return fmt::format("{}", fmt::join(all, ", "));
    };
    fail("no model is in both: the baseline has {}, and the results have {}", names(baseline),
         names(results));
  }
  Json comparison = judge_all(pairs, options.margin);
  for (const Json& entry : left_out) comparison["models"].push_back(entry);
  comparison.update({{"baseline", provenance_of(baseline)}, {"results", provenance_of(results)}});
  return comparison;
}

Json compare_with_expected(const Suite& suite, const Json& results) {
  std::vector<Pair> pairs;
  for (const Json& model : results["models"]) {
    const auto expected = expected_of(suite, model);
    if (expected.empty()) continue;
    Reference& reference = pairs.emplace_back(Pair{&model}).reference.emplace();
    for (const auto& [name, value] : expected) {
      if (model["counters"].contains(name)) {
        reference.counters[name] = std::llround(value.value);
      } else {
        reference.times[name] = Estimate::exactly(value.value);
      }
    }
  }
  return judge_all(pairs, std::nullopt);
}

Json accept_improvements(const Json& baseline, const Json& results, const Json& comparison) {
  const auto is_accepted = [&](const Json& model) {
    const Json& verdict = find_model(comparison, model)->at("verdict");
    return verdict == "improved" || verdict == "new";
  };
  if (std::ranges::none_of(results["models"], is_accepted)) return baseline;
  Json accepted = results;
  accepted["models"] = Json::array();
  for (Json model : baseline["models"]) {
    const Json* result = find_model(results, model);
    if (has_failed(model) || (result && is_accepted(*result))) continue;
    if (!model.contains("kept_from")) model["kept_from"] = provenance_of(baseline);
    accepted["models"].push_back(model);
  }
  std::ranges::copy_if(results["models"], std::back_inserter(accepted["models"]), is_accepted);
  return accepted;
}

size_t accept_as_expected(const std::filesystem::path& path, const Suite& suite,
                          const Json& results) {
  std::vector<std::pair<ExpectedValue, std::string>> changes;
  for (const Json& model : results["models"]) {
    for (const auto& [name, value] : expected_of(suite, model)) {
      const Json& measured = model.contains(name) ? model[name] : model["counters"][name];
      if (measured != value.value) changes.emplace_back(value, measured.dump());
    }
  }
  if (!changes.empty()) rewrite_suite(path, changes);
  return changes.size();
}

}  // namespace pumice::perf
