// What a comparison says. docs/json.md explains each field.
#pragma once

#include "tools/gate/results.h"

namespace pumice::perf {

/// A counter or a time.
using Figure = std::variant<int64_t, double>;

enum class MetricVerdict : uint8_t { Unchanged, Slower, Faster, Noisy, TooNoisy, Worse, Better };
constexpr auto words_of(MetricVerdict) {
  return std::array{"unchanged", "slower", "faster", "noisy", "too_noisy", "worse", "better"};
}

enum class ModelVerdict : uint8_t {
  Unchanged,
  Improved,
  Noisy,
  Regressed,
  Failed,
  New,
  NotRun,
  NotRequested,
  NotJudged,
};
constexpr auto words_of(ModelVerdict) {
  return std::array{"unchanged", "improved", "noisy",         "regressed", "failed",
                    "new",       "not_run",  "not_requested", "not_judged"};
}

struct JudgedMetric {
  std::string metric;
  Figure baseline, result;
  reports::Nullable<double> change;
  std::optional<double> p_value;  // of a time
  MetricVerdict verdict;
  PUMICE_FIELDS(metric, baseline, result, change, p_value, verdict)
};

struct BlamedKernel : WorkLabel {
  double baseline_us, result_us, share;
  PUMICE_MORE_FIELDS(WorkLabel, baseline_us, result_us, share)
};

struct JudgedModel : Subject {
  ModelVerdict verdict = ModelVerdict::NotJudged;
  std::vector<JudgedMetric> metrics;
  std::vector<BlamedKernel> kernels;
  std::vector<std::string> notes;
  std::optional<double> margin;
  PUMICE_MORE_FIELDS(Subject, verdict, metrics, kernels, notes, margin)
};

struct Comparison {
  int format_version = 1;
  bool passed = false;
  double significance_level = 0;
  std::vector<JudgedModel> models;
  std::optional<Provenance> baseline, results;  // not against a suite's expected values
  PUMICE_FIELDS(format_version, passed, significance_level, models, baseline, results)
};

std::string comparison_text(const Comparison& comparison);
/// For one that has a `baseline` and `results`.
std::string comparison_markdown(const Comparison& comparison);
std::string comparison_csv(const Comparison& comparison);

}  // namespace pumice::perf
