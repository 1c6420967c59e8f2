#pragma once

#include "tools/gate/bench_request.h"
#include "tools/gate/results.h"

namespace pumice::perf {

/// The names of the `models` and `architectures` that a request selects.
Json list_selection(const Suite& suite, const BenchRequest& request);

/// Measures each model in fresh processes of each of `commands`, which are builds of `pumice` and
/// take turns. Gives a document of results for each; a failed model has an `error`.
std::vector<Json> bench(const Suite& suite, const BenchRequest& request,
                        const std::vector<std::string>& commands);

}  // namespace pumice::perf
