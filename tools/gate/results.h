// The results of a benchmark. docs/json.md explains each field.
#pragma once

#include <filesystem>

#include "tools/check/verdict.h"
#include "tools/gate/suite.h"
#include "tools/timing/measurement.h"
#include "tools/timing/statistics.h"

namespace pumice::perf {

using reports::Verdict;

constexpr int64_t kResultsVersion = 1;

/// Empty if no process answered.
struct BuildIdentity {
  std::optional<std::string> version, commit, type, compiler;
  std::optional<bool> lto, tracy;
  Document unknown;
  PUMICE_FIELDS(version, commit, type, compiler, lto, tracy)
};

/// What `pumice measure` prints after its Measurement.
struct Signature {
  std::optional<int64_t> format_version;
  std::optional<BuildIdentity> build;
  PUMICE_FIELDS(format_version, build)
};

/// When, and by what, results were made.
struct Provenance {
  std::string date, commit;
  BuildIdentity build;
  Document unknown;
  PUMICE_FIELDS(date, commit, build)
};

/// What is measured, and by which its figures are matched with others.
struct Subject {
  std::string name, architecture;
  PUMICE_FIELDS(name, architecture)
};

/// The measurements of all processes together. Unless it has failed, it has a `margin`, a `device`
/// and `counters`.
struct ModelResult : Subject, Measurement {
  std::optional<std::string> file;
  std::optional<OptionTexts> options;
  std::optional<double> margin;
  std::optional<double> median_ms, p95_ms, device_ms, samples_per_second, first_load_ms;
  std::optional<std::vector<int64_t>> samples_per_process;
  std::optional<Provenance> kept_from;
  Document unknown;
  PUMICE_FIELDS(name, architecture, file, options, margin, device, error, status, inputs, counters,
                median_ms, p95_ms, device_ms, samples_per_second, batch, load_ms, first_load_ms,
                output_error, kernels, samples_per_process, samples_ms, device_samples_ms,
                kept_from)
};

/// The lists that narrowed a run, so that a comparison does not miss what they leave out.
struct Requested {
  std::optional<std::vector<std::string>> models, architectures;
  Document unknown;
  PUMICE_FIELDS(models, architectures)
};

/// What stands before the fields of a lone model.
struct ResultsHeading : Provenance {
  int64_t format_version = kResultsVersion;
  std::optional<Requested> requested;
  PUMICE_FIELDS(format_version, date, commit, build, requested)
};

struct Results : ResultsHeading {
  std::vector<ModelResult> models;
  std::optional<std::string> suite;
  std::optional<Document> expected;  // a comparison, which is only passed on
  PUMICE_FIELDS(format_version, date, commit, build, models, requested, suite, expected)
};

struct TimeMetric {
  const char* name;
  std::optional<double> ModelResult::* median;
  const char* samples_name;
  Samples Measurement::* samples;  // which it is judged by
  bool is_on_device;
};
constexpr std::array<TimeMetric, 2> kTimes{
    {{"median_ms", &ModelResult::median_ms, "samples_ms", &Measurement::samples_ms, false},
     {"device_ms", &ModelResult::device_ms, "device_samples_ms", &Measurement::device_samples_ms,
      true}}};

Results read_results(const std::filesystem::path& path);
/// As it is stored: the results of one model's file have that model's fields at the top.
std::string results_json(const Results& results);
std::string results_text(const Results& results);

inline bool has_failed(const Measurement& model) { return model.error.has_value(); }
/// Whether a model that did not fail was run, and not only planned for.
inline bool is_timed(const Measurement& model) { return model.device->type != kPlannedType; }
inline Provenance provenance_of(const Results& run) { return {run.date, run.commit, run.build}; }
/// Whether every model was measured. `whose` follows each one's label.
Verdict judge_measurements(const Results& results, const std::string& whose = "");
/// "resnet50 on nvidia-hopper".
std::string label_of(const Subject& model);

/// The median of each process. Empty if the model has no such samples.
std::vector<double> process_medians(const ModelResult& model, const TimeMetric& metric);

/// Throws unless `document` has a `format_version` that this release can read.
void check_version(const Document& document, int64_t newest);
/// Throws Malformed if a model has neither failed nor what all others have.
void require_figures(const ModelResult& model);

}  // namespace pumice::perf
