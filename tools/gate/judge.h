// Holds measured models to figures, which are a baseline's or a suite's expected values.
#pragma once

#include <optional>

#include "tools/gate/comparison.h"

namespace pumice::perf {

/// One model that a comparison is asked about.
struct Case {
  enum class Kind : uint8_t {
    Held,          // to the figures below
    New,           // It has no baseline.
    First,         // It has none, and is meant to become it.
    NotRun,        // Only the baseline has it.
    NotRequested,  // The same, since the run was asked for other models.
  };
  Kind kind;
  const ModelResult* model;

  std::map<std::string, Estimate> times;
  std::map<std::string_view, int64_t> counters;
  double margin = 0;
  std::vector<TimedWork> kernels;

  std::vector<std::string> notes;
  /// Why something that was asked cannot be judged.
  std::vector<std::string> gaps;
  Verdict::Status status_of_gaps = Verdict::Status::Failed;
};

struct Judgement {
  Comparison comparison;  // with a model for each case, in order
  Verdict verdict;
};

Judgement judge(const std::vector<Case>& cases);

/// False if the model has no such samples, or a process whose time is 0.
bool has_time(const ModelResult& model, const TimeMetric& metric);
/// Throws if there are too few processes.
Estimate estimate_of(const ModelResult& model, const TimeMetric& metric);

}  // namespace pumice::perf
