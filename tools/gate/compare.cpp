#include "tools/gate/compare.h"

#include "tools/gate/setup.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

// A plan for the device at hand may have been stored with that device's name as its architecture.
bool is_named_after_device(const Json& model, const Json& other) {
  return other.contains("device") && model["architecture"] == other["device"].value("name", Json());
}

const Json* find_model(const Json& results, const Json& like) {
  for (const Json& model : results["models"]) {
    if (model["name"] == like["name"] && model["architecture"] == like["architecture"])
      return &model;
  }
  for (const Json& model : results["models"]) {
    if (model["name"] == like["name"] &&
        (is_named_after_device(model, like) || is_named_after_device(like, model)))
      return &model;
  }
  return nullptr;
}

[[noreturn]] void refuse_devices(const Json& before, const Json& after, const char* key,
                                 const char* remedy = "") {
  fail(
      "results from different devices cannot be compared: the baseline of {} is from {}, and its "
      "result from {}{}",
      after["name"].get<std::string>(), before["device"].value(key, Json()).dump(),
      after["device"].value(key, Json()).dump(), remedy);
}

// Then its time on the device is rightly 0.
bool does_no_work_on_device(const Json& model) {
  return model["counters"][model["architecture"] == kCpuArchitecture ? "cpu_ops" : "dispatches"] ==
         0;
}

// Holds a model to each time that both sides have. One that either should have, and lacks, is a
// gap.
void add_times(const Json& before, const Json& after, Case& held) {
  for (const TimeMetric& metric : kTimes) {
    if (has_time(before, metric) && has_time(after, metric)) {
      held.times[metric.name] = estimate_of(before, metric);
      continue;
    }
    const auto mentions = [&](const Json& model) {
      return model.contains(metric.name) || model.contains(metric.samples);
    };
    if (metric.is_on_device && !mentions(before) && !mentions(after)) {
      held.notes.emplace_back("the device has no timestamps, so its own time is not compared");
      continue;
    }
    const auto lacks = [&](const Json& model) {
      return !has_time(model, metric) && !(metric.is_on_device && does_no_work_on_device(model));
    };
    if (!lacks(before) && !lacks(after)) continue;
    held.gaps.push_back(fmt::format("the samples of {} are 0 or missing in the {}", metric.name,
                                    lacks(after) ? "results" : "baseline"));
  }
}

void require_same_device(const Json& before, const Json& after, const CompareOptions& options,
                         std::vector<std::string>& notes) {
  const auto differs = [&](const char* key) {
    return before["device"].value(key, Json()) != after["device"].value(key, Json());
  };
  if (differs("name")) refuse_devices(before, after, "name");
  if (differs("uuid") && !options.allows_other_unit)
    refuse_devices(before, after, "uuid", ". They have one name, so --allow-other-unit permits it");
  if (differs("uuid")) notes.emplace_back("the baseline is from another unit of this device");
  if (differs("driver")) notes.emplace_back("the driver has changed");
}

// The change under test must not set its own limit.
double narrower_margin(const Json& before, const Json& after) {
  return std::min(before["margin"].get<double>(), after["margin"].get<double>());
}

Case held_to(const Json& baseline, const Json& before, const Json& results, const Json& after,
             const CompareOptions& options) {
  Case held{Case::Kind::Held, &after};
  if (is_timed(before) != is_timed(after)) {
    fail("{} was timed in the {}, but only planned for in the {}. Make both in the same way",
         label_of(after), is_timed(before) ? "baseline" : "results",
         is_timed(before) ? "results" : "baseline");
  }
  require_same_device(before, after, options, held.notes);
  const std::vector<std::string> unlike = differences(baseline, before, results, after);
  if (!unlike.empty() && !options.allows_unlike) {
    fail("{} is unlike its baseline: {}. Make a new baseline, or compare with --allow-unlike",
         label_of(after), fmt::join(unlike, "; "));
  }
  held.notes.insert(held.notes.end(), unlike.begin(), unlike.end());

  held.margin = options.margin.value_or(narrower_margin(before, after));
  if (!options.margin && after["margin"] > before["margin"])
    held.notes.push_back(fmt::format("the baseline's margin of {:g}% holds", 100 * held.margin));
  if (is_timed(after)) add_times(before, after, held);
  for (const char* name : kCounters) held.counters[name] = before["counters"][name];
  held.kernels = before.value("kernels", Json::array());
  return held;
}

Case without_baseline(const Json& model, const CompareOptions& options) {
  if (!options.makes_baselines || has_failed(model)) return {Case::Kind::New, &model};
  // It must be fit for later results to be held to.
  Case first{Case::Kind::First, &model};
  if (is_timed(model)) add_times(model, model, first);
  first.times.clear();
  return first;
}

bool was_requested(const Json& results, const Json& model) {
  const Json requested = results.value("requested", Json::object());
  const auto selects = [&](const char* list, const char* key) {
    return !requested.contains(list) || std::ranges::count(requested[list], model[key]) != 0;
  };
  return selects("models", "name") && selects("architectures", "architecture");
}

void add_models_left_out(const Json& baseline, const Json& results, std::vector<Case>& cases) {
  for (const Json& before : baseline["models"]) {
    bool is_answered = find_model(results, before) != nullptr;
    for (const Json& model : results["models"]) {
      if (is_answered || model["name"] != before["name"] || find_model(baseline, model)) continue;
      // One that failed early never learnt its architecture.
      is_answered = model["architecture"] == "" || before["architecture"] == "";
      if (!has_failed(model) && !has_failed(before)) refuse_devices(before, model, "name");
    }
    if (is_answered) continue;
    cases.push_back(
        {was_requested(results, before) ? Case::Kind::NotRun : Case::Kind::NotRequested, &before});
  }
}

void require_a_common_model(const Json& baseline, const Json& results) {
  const auto names = [](const Json& document) {
    std::set<std::string> all;
    for (const Json& model : document["models"]) all.insert(model["name"].get<std::string>());
    return all;
  };
  const std::set<std::string> before = names(baseline);
  const std::set<std::string> after = names(results);
  if (after.empty()) fail("the results have no model");
  if (before.empty() || std::ranges::find_first_of(before, after) != before.end()) return;
  fail("no model is in both: the baseline has {}, and the results have {}", fmt::join(before, ", "),
       fmt::join(after, ", "));
}

Json provenance_of(const Json& results) {
  Json fields;
  for (const char* key : kProvenance) fields[key] = results[key];
  return fields;
}

}  // namespace

Comparison compare(const Json& baseline, const Json& results, const CompareOptions& options) {
  require_a_common_model(baseline, results);
  std::vector<Case> cases;
  for (const Json& model : results["models"]) {
    const Json* before = find_model(baseline, model);
    cases.push_back(before && !has_failed(*before) && !has_failed(model)
                        ? held_to(baseline, *before, results, model, options)
                        : without_baseline(model, options));
  }
  add_models_left_out(baseline, results, cases);
  Comparison comparison = judge(cases);
  comparison.document.update(
      {{"baseline", provenance_of(baseline)}, {"results", provenance_of(results)}});
  return comparison;
}

Json accept_improvements(const Json& baseline, const Json& results, const Json& comparison) {
  const auto is_accepted = [&](const Json& model) {
    const Json& verdict = find_model(comparison, model)->at("verdict");
    return verdict == "improved" || verdict == "new";
  };
  if (std::ranges::none_of(results["models"], is_accepted)) return baseline;
  Json accepted = results;
  accepted.erase("requested");
  accepted["models"] = Json::array();
  for (Json model : baseline["models"]) {
    const Json* result = find_model(results, model);
    if (has_failed(model) || (result && is_accepted(*result))) continue;
    if (!model.contains("kept_from")) model["kept_from"] = provenance_of(baseline);
    accepted["models"].push_back(model);
  }
  for (Json model : results["models"]) {
    if (!is_accepted(model)) continue;
    if (const Json* before = find_model(baseline, model); before && !has_failed(*before))
      model["margin"] = narrower_margin(*before, model);
    accepted["models"].push_back(model);
  }
  return accepted;
}

}  // namespace pumice::perf
