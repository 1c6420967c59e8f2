// The share of a benchmark that one process does.
#pragma once

#include "runtime/session.h"
#include "tools/timing/measurement.h"

namespace pumice::perf {

/// The model ran, but gave a wrong result.
class WrongOutput : public Error {
 public:
  using Error::Error;
};

struct MeasureRequest {
  std::string model;
  Options options;
  std::function<std::vector<Array>(const Executable&)> read_inputs;
  /// False if `read_inputs` makes them up.
  bool has_given_inputs;
  double seconds;
  /// Whether to check the first calls, and the outputs of the last timed one.
  bool verifies;
  /// The user's own value for each output. With none, they are computed on the CPU.
  std::vector<Array> expected;
  /// 0 for the one that fits the precision.
  double tolerance;
};

Measurement measure(const MeasureRequest& request);

/// Gives `device`, `inputs` and `counters` from the plan alone, which with a target needs no GPU.
Measurement count(const std::string& model, const Options& options);

}  // namespace pumice::perf
