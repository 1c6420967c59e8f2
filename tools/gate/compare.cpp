#include "tools/gate/compare.h"

#include <algorithm>

#include "tools/gate/setup.h"
#include "tools/timing/architectures.h"

namespace pumice::perf {
namespace {

// A plan for the device at hand may have been stored with that device's name as its architecture.
bool is_named_after_device(const ModelResult& model, const ModelResult& other) {
  return other.device && model.architecture == other.device->name;
}

const ModelResult* find_model(const Results& results, const ModelResult& like) {
  for (const ModelResult& model : results.models) {
    if (model.name == like.name && model.architecture == like.architecture) return &model;
  }
  for (const ModelResult& model : results.models) {
    if (model.name == like.name &&
        (is_named_after_device(model, like) || is_named_after_device(like, model)))
      return &model;
  }
  return nullptr;
}

// `before` and `after` are what tells the devices apart.
[[noreturn]] void refuse_devices(const Subject& model, const std::optional<std::string>& before,
                                 const std::optional<std::string>& after, const char* remedy = "") {
  fail(
      "results from different devices cannot be compared: the baseline of {} is from {}, and its "
      "result from {}{}",
      model.name, Document::of(before).on_one_line(), Document::of(after).on_one_line(), remedy);
}

// Then its time on the device is rightly 0.
bool does_no_work_on_device(const ModelResult& model) {
  const Counters& counters = *model.counters;
  return (model.architecture == kCpuArchitecture ? counters.cpu_ops : counters.dispatches) == 0;
}

// Holds a model to each time that both sides have. One that either should have, and lacks, is a
// gap.
void add_times(const ModelResult& before, const ModelResult& after, Case& held) {
  for (const TimeMetric& metric : kTimes) {
    if (has_time(before, metric) && has_time(after, metric)) {
      held.times[metric.name] = estimate_of(before, metric);
      continue;
    }
    const auto mentions = [&](const ModelResult& model) {
      return model.*metric.median || model.*metric.samples;
    };
    if (metric.is_on_device && !mentions(before) && !mentions(after)) {
      held.notes.emplace_back("the device has no timestamps, so its own time is not compared");
      continue;
    }
    const auto lacks = [&](const ModelResult& model) {
      return !has_time(model, metric) && !(metric.is_on_device && does_no_work_on_device(model));
    };
    if (!lacks(before) && !lacks(after)) continue;
    held.gaps.push_back(fmt::format("the samples of {} are 0 or missing in the {}", metric.name,
                                    lacks(after) ? "results" : "baseline"));
  }
}

void require_same_device(const Subject& model, const DeviceIdentity& before,
                         const DeviceIdentity& after, const CompareOptions& options,
                         std::vector<std::string>& notes) {
  if (before.name != after.name) refuse_devices(model, before.name, after.name);
  if (before.uuid != after.uuid && !options.allows_other_unit) {
    refuse_devices(model, before.uuid, after.uuid,
                   ". They have one name, so --allow-other-unit permits it");
  }
  if (before.uuid != after.uuid)
    notes.emplace_back("the baseline is from another unit of this device");
  if (before.driver != after.driver) notes.emplace_back("the driver has changed");
}

// The change under test must not set its own limit.
double narrower_margin(const ModelResult& before, const ModelResult& after) {
  return std::min(*before.margin, *after.margin);
}

Case held_to(const Results& baseline, const ModelResult& before, const Results& results,
             const ModelResult& after, const CompareOptions& options) {
  Case held{Case::Kind::Held, &after};
  if (is_timed(before) != is_timed(after)) {
    fail("{} was timed in the {}, but only planned for in the {}. Make both in the same way",
         label_of(after), is_timed(before) ? "baseline" : "results",
         is_timed(before) ? "results" : "baseline");
  }
  require_same_device(after, *before.device, *after.device, options, held.notes);
  const std::vector<std::string> unlike = differences(baseline, before, results, after);
  if (!unlike.empty() && !options.allows_unlike) {
    fail("{} is unlike its baseline: {}. Make a new baseline, or compare with --allow-unlike",
         label_of(after), fmt::join(unlike, "; "));
  }
  held.notes.insert(held.notes.end(), unlike.begin(), unlike.end());

  held.margin = options.margin.value_or(narrower_margin(before, after));
  if (!options.margin && after.margin > before.margin)
    held.notes.push_back(fmt::format("the baseline's margin of {:g}% holds", 100 * held.margin));
  if (is_timed(after)) add_times(before, after, held);
  for (const auto& counter : reports::amounts_of(*before.counters)) held.counters.insert(counter);
  if (before.kernels) held.kernels = *before.kernels;
  return held;
}

Case without_baseline(const ModelResult& model, const CompareOptions& options) {
  if (!options.makes_baselines || has_failed(model)) return {Case::Kind::New, &model};
  // It must be fit for later results to be held to.
  Case first{Case::Kind::First, &model};
  if (is_timed(model)) add_times(model, model, first);
  first.times.clear();
  return first;
}

bool was_requested(const Results& results, const ModelResult& model) {
  const auto selects = [](const auto& names, const std::string& name) {
    return !names || std::ranges::count(*names, name) != 0;
  };
  return !results.requested || (selects(results.requested->models, model.name) &&
                                selects(results.requested->architectures, model.architecture));
}

void add_models_left_out(const Results& baseline, const Results& results,
                         std::vector<Case>& cases) {
  for (const ModelResult& before : baseline.models) {
    bool is_answered = find_model(results, before) != nullptr;
    for (const ModelResult& model : results.models) {
      if (is_answered || model.name != before.name || find_model(baseline, model)) continue;
      // One that failed early never learnt its architecture.
      is_answered = model.architecture.empty() || before.architecture.empty();
      if (!has_failed(model) && !has_failed(before))
        refuse_devices(model, before.device->name, model.device->name);
    }
    if (is_answered) continue;
    cases.push_back(
        {was_requested(results, before) ? Case::Kind::NotRun : Case::Kind::NotRequested, &before});
  }
}

void require_a_common_model(const Results& baseline, const Results& results) {
  const auto names = [](const Results& run) {
    std::set<std::string> all;
    for (const ModelResult& model : run.models) all.insert(model.name);
    return all;
  };
  const std::set<std::string> before = names(baseline);
  const std::set<std::string> after = names(results);
  if (after.empty()) fail("the results have no model");
  if (before.empty() || std::ranges::find_first_of(before, after) != before.end()) return;
  fail("no model is in both: the baseline has {}, and the results have {}", fmt::join(before, ", "),
       fmt::join(after, ", "));
}

}  // namespace

Judgement compare(const Results& baseline, const Results& results, const CompareOptions& options) {
  require_a_common_model(baseline, results);
  std::vector<Case> cases;
  for (const ModelResult& model : results.models) {
    const ModelResult* before = find_model(baseline, model);
    cases.push_back(before && !has_failed(*before) && !has_failed(model)
                        ? held_to(baseline, *before, results, model, options)
                        : without_baseline(model, options));
  }
  add_models_left_out(baseline, results, cases);
  Judgement judgement = judge(cases);
  judgement.comparison.baseline = provenance_of(baseline);
  judgement.comparison.results = provenance_of(results);
  return judgement;
}

std::optional<Results> accept_improvements(const Results& baseline, const Results& results,
                                           const Comparison& comparison) {
  // A comparison starts with the models of the results, in their order.
  const auto is_accepted = [&](const ModelResult& model) {
    const ModelVerdict verdict = comparison.models.at(&model - results.models.data()).verdict;
    return verdict == ModelVerdict::Improved || verdict == ModelVerdict::New;
  };
  if (std::ranges::none_of(results.models, is_accepted)) return std::nullopt;
  Results accepted = results;
  accepted.requested.reset();
  accepted.models.clear();
  for (const ModelResult& model : baseline.models) {
    const ModelResult* result = find_model(results, model);
    if (has_failed(model) || (result && is_accepted(*result))) continue;
    accepted.models.emplace_back(model).kept_from =
        model.kept_from.value_or(provenance_of(baseline));
  }
  for (const ModelResult& model : results.models) {
    if (!is_accepted(model)) continue;
    accepted.models.push_back(model);
    if (const ModelResult* before = find_model(baseline, model); before && !has_failed(*before))
      accepted.models.back().margin = narrower_margin(*before, model);
  }
  return accepted;
}

}  // namespace pumice::perf
