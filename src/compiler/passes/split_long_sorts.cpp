// Workgroups sort short spans, and rounds of merging join those. Each round drops the keys that can
// no longer be among those kept, so choosing a few of many is no whole sort.
#include <algorithm>
#include <cmath>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ops/functions.h"

namespace pumice::passes {
namespace {

constexpr int64_t kShortSpan = prim::Sort::kShortSpan;

// A key searches each run that it is merged with, and each round costs two dispatches.
int64_t runs_to_merge(int64_t runs) {
  constexpr double kMostRuns = 8;
  const double doublings = std::log2(static_cast<double>(runs));
  const double rounds = std::ceil(doublings / std::log2(kMostRuns));
  return rounds <= 1 ? runs : static_cast<int64_t>(std::ceil(std::exp2(doublings / rounds)));
}

Value sort_in_rounds(const prim::Sort& whole, Value keys, int64_t length) {
  const int last = keys.rank() - 1;
  std::optional<Value> positions;
  prim::Sort round = whole;
  const auto run_round = [&] {
    const Value order = sort_rows(keys, round);
    positions = positions ? ops::take_along(*positions, last, order) : order;
    keys = ops::take_along(keys, last, order);
  };
  while (keys.shape(-1).max() > kShortSpan) {
    const bool sorts_afresh = !positions || whole.kept <= kShortSpan / 4;
    const int64_t run = round.sorted_run;
    round.span = sorts_afresh ? kShortSpan : run * runs_to_merge(ceil_div(length, run));
    if (positions && length <= round.span) break;
    run_round();
    length = round.result_length(length).offset();
    round.sorted_run = std::min(round.span, round.kept);
  }
  round.span = whole.span;
  run_round();
  return positions.value();
}

}  // namespace

Graph split_long_sorts(const Graph& graph, const Settings& settings) {
  // The last round merges however many runs there are, so a call may be longer still, but slowly.
  constexpr int64_t kExpectedLength = 1 << 18;
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Sort>() || !site.on_gpu()) return site.unchanged();
    const Expr length = site.inputs[0].shape(-1);
    const int64_t planned =
        std::max(length.evaluate(settings.sizes), std::min(length.max(), kExpectedLength));
    const Value order = sort_in_rounds(*site.node.as<prim::Sort>(), site.inputs[0], planned);
    // The same length, in the words that its readers know.
    return reindex(order, site.node.type.shape, axes_of(site.node.type.shape));
  });
}

}  // namespace pumice::passes
