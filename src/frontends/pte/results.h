#pragma once

#include "frontends/pte/builder.h"

namespace pumice::pte {

/// How the outputs of a Vulkan payload become the results of the call to it.
struct ResultMatch {
  size_t updates = 0;           // The first outputs are the new values of buffers.
  std::vector<size_t> outputs;  // for each result
};

/// A payload lists equal outputs once, so `y, y.clone()` is one output and two results, and only
/// their types say which. Gives every way in which they fit, up to two, with the fewest updates.
std::vector<ResultMatch> match_results(const std::vector<ResultType>& outputs,
                                       const std::vector<ResultType>& results, Builder& builder);

}  // namespace pumice::pte
