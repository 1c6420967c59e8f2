// The gate. docs/json.md has the schema of a comparison.
#pragma once

#include <optional>

#include "tools/gate/judge.h"

namespace pumice::perf {

struct CompareOptions {
  /// In place of each model's own.
  std::optional<double> margin;
  /// Accepts another card or chip of the same name.
  bool allows_other_unit = false;
  /// Accepts other options, inputs or kinds of build.
  bool allows_unlike = false;
  /// A model with no baseline is meant to become it.
  bool makes_baselines = false;
};

/// Throws if the two are from different devices, are otherwise unlike, or have nothing in common.
Comparison compare(const Json& baseline, const Json& results, const CompareOptions& options);

/// `baseline`, with the models of `results` that are new or improved. The others keep their old
/// figures, so that slowdowns within the margin cannot add up unseen.
Json accept_improvements(const Json& baseline, const Json& results, const Json& comparison);

std::string comparison_text(const Json& comparison);
std::string comparison_markdown(const Json& comparison);
std::string comparison_csv(const Json& comparison);

}  // namespace pumice::perf
