#pragma once

#include "tools/gate/bench_request.h"
#include "tools/gate/results.h"

namespace pumice::perf {

/// The names that a request selects.
struct Selection {
  int64_t format_version = kResultsVersion;
  std::vector<std::string> models, architectures;
  PUMICE_FIELDS(format_version, models, architectures)
};

Selection list_selection(const Suite& suite, const BenchRequest& request);

/// Measures each model in fresh processes of each of `commands`, which are builds of `pumice` and
/// take turns. Gives results for each; a failed model has an `error`.
std::vector<Results> bench(const Suite& suite, const BenchRequest& request,
                           const std::vector<std::string>& commands);

}  // namespace pumice::perf
