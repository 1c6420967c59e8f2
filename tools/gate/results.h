// The results of a benchmark, as a document with a list of `models`. docs/json.md has its schema.
#pragma once

#include <filesystem>

#include "reports/json.h"
#include "tools/check/verdict.h"
#include "tools/gate/suite.h"
#include "tools/timing/statistics.h"

namespace pumice::perf {

using reports::Json;
using reports::Verdict;

constexpr int kResultsVersion = 1;

/// The fields that say when, and by what, results were made.
constexpr std::array kProvenance{"date", "commit", "build"};

Json read_results(const std::filesystem::path& path);
/// As it is stored: the results of one model's file have that model's fields at the top.
std::string results_json(const Json& results);
std::string results_text(const Json& results);

inline bool has_failed(const Json& model) { return model.contains("error"); }
/// Whether a model that did not fail was run, and not only planned for.
inline bool is_timed(const Json& model) {
  return model.at("device").value("type", "") != "planned";
}
/// Whether every model was measured. `whose` follows each one's label.
Verdict judge_measurements(const Json& results, const std::string& whose = "");
/// "resnet50 on nvidia-hopper".
std::string label_of(const Json& model);

/// The median of each process. Empty if the model has no such samples.
std::vector<double> process_medians(const Json& model, const TimeMetric& metric);

/// Throws unless `document` has a `format_version` that this release can read.
void check_version(const Json& document, int newest);

}  // namespace pumice::perf
