#include "frontends/pte/results.h"

#include <algorithm>

namespace pumice::pte {
namespace {

// The widths of dtypes differ, since the exporter narrows them inside a payload.
bool is_alike(const ResultType& a, const ResultType& b) {
  if (!a || !b) return !a && !b;
  const auto kind = [](const TracedTensor& type) {
    return std::pair(type.dtype == DType::Bool, type.dtype && is_floating(*type.dtype));
  };
  return a->shape == b->shape && kind(*a) == kind(*b);
}

}  // namespace

std::vector<ResultMatch> match_results(const std::vector<ResultType>& outputs,
                                       const std::vector<ResultType>& results, Builder& builder) {
  builder.count_arguments(std::ssize(outputs) * std::ssize(results));
  // fits[i][seen]: the results from `i` on can be matched, once `seen` outputs have appeared. Each
  // result is either the next output or one of those again.
  std::vector fits(results.size() + 1, std::vector<bool>(outputs.size() + 1));
  fits.back().back() = true;
  for (size_t i = results.size(); i-- > 0;) {
    bool can_repeat = false;
    for (size_t seen = 0; seen <= outputs.size(); ++seen) {
      const bool is_next = seen < outputs.size() && is_alike(outputs[seen], results[i]);
      fits[i][seen] = (can_repeat && fits[i + 1][seen]) || (is_next && fits[i + 1][seen + 1]);
      can_repeat |= is_next;
    }
  }
  const auto updates = static_cast<size_t>(std::ranges::find(fits[0], true) - fits[0].begin());
  if (updates > outputs.size()) return {};

  // If there are several ways, the first and the last of them differ.
  const auto follow = [&](bool takes_last) {
    ResultMatch match{updates};
    size_t seen = updates;
    for (size_t i = 0; i < results.size(); ++i) {
      std::vector<size_t> choices;
      for (size_t at = 0; at <= seen && at < outputs.size(); ++at) {
        if (is_alike(outputs[at], results[i]) && fits[i + 1][std::max(seen, at + 1)])
          choices.push_back(at);
      }
      match.outputs.push_back(takes_last ? choices.back() : choices.front());
      seen = std::max(seen, match.outputs.back() + 1);
    }
    return match;
  };
  std::vector matches{follow(false), follow(true)};
  if (matches[0].outputs == matches[1].outputs) matches.pop_back();
  return matches;
}

}  // namespace pumice::pte
