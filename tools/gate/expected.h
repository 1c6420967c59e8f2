// A suite's expected values, as a baseline.
#pragma once

#include "tools/gate/bench_request.h"
#include "tools/gate/judge.h"

namespace pumice::perf {

/// Leaves out the models that have no expected values for their architecture.
Judgement compare_with_expected(const Suite& suite, const BenchRequest& request,
                                const Results& results);

/// Whether `results` have a like figure for each expected value, of which there must be some.
Verdict can_become_expected(const Suite& suite, const BenchRequest& request,
                            const Results& results);

/// Rewrites each expected value in a suite's file with what was measured. Gives how many changed.
/// The file is read again, and refused if it no longer asks for what `as_read` did.
size_t accept_as_expected(const std::filesystem::path& path, const Suite& as_read,
                          const Results& results);

}  // namespace pumice::perf
