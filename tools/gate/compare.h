// The gate: holds results to a baseline.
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
Judgement compare(const Results& baseline, const Results& results, const CompareOptions& options);

/// `baseline`, with the models of `results` that are new or improved. The others keep their old
/// figures, so that slowdowns within the margin cannot add up unseen. Nothing if there is none.
std::optional<Results> accept_improvements(const Results& baseline, const Results& results,
                                           const Comparison& comparison);

}  // namespace pumice::perf
