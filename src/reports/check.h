#pragma once

#include "runtime/session.h"

namespace pumice::reports {

struct CheckRequest {
  std::vector<Array> inputs;
  /// The user's own values for the first outputs.
  std::vector<Array> expected;
  /// How many more times to run, to catch results that vary.
  int repeats = 0;
};

struct CheckReport {
  bool passed;
  std::string json;
  std::string text;
};

/// Compares the session with the CPU on the primitives before any rewrite, at the outputs and at
/// every value that a kernel stores. Resets the session's state.
CheckReport check(Session& session, const CheckRequest& request);

/// Values of the lowered graph, computed on the CPU from the saved state.
cpu::Values reference_values(const Blueprint& blueprint, std::span<const Array> inputs,
                             std::span<const NodeId> wanted);

/// Runs from the saved state on copies of `inputs`, which the model may write to.
std::vector<Tensor> run_afresh(Session& session, std::span<const Array> inputs,
                               const Instrumentation& instrumentation = {},
                               const Inspector& inspect = {});

}  // namespace pumice::reports
