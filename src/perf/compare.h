// The gate. docs/json.md has the schema of a comparison.
#pragma once

#include <optional>

#include "perf/results.h"

namespace pumice::perf {

struct CompareOptions {
  /// In place of each model's own.
  std::optional<double> margin;
  /// Accepts another card or chip of the same name.
  bool allows_other_unit = false;
};

/// Throws if the two are from different devices, or have nothing in common.
Json compare(const Json& baseline, const Json& results, const CompareOptions& options);

/// The same, with a suite's expected values for a baseline. Models that have none are left out.
Json compare_with_expected(const Suite& suite, const Json& results);

/// `baseline`, with the models of `results` that are new or improved. The others keep their old
/// figures, so that slowdowns within the margin cannot add up unseen.
Json accept_improvements(const Json& baseline, const Json& results, const Json& comparison);

/// Rewrites each expected value in a suite's file with what was measured. Gives how many changed.
size_t accept_as_expected(const std::filesystem::path& path, const Suite& suite,
                          const Json& results);

std::string comparison_text(const Json& comparison);
std::string comparison_markdown(const Json& comparison);
std::string comparison_csv(const Json& comparison);

}  // namespace pumice::perf
