// Workgroups sort short spans, and rounds of merging join those. Each round drops the keys that can
// no longer be among those kept, so choosing a few of many is no whole sort. Where more are kept
// than one round can join, a radix sort takes fewer steps.
#include <algorithm>
#include <cmath>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ops/functions.h"

namespace pumice::passes {
namespace {

constexpr int64_t kShortSpan = prim::Sort::kShortSpan;

constexpr int64_t kMostRuns = 8;
constexpr int64_t kOneRound = kMostRuns * kShortSpan;

// A key searches each run that it is merged with, and each round costs two dispatches.
int64_t runs_to_merge(int64_t runs) {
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

// `keys` are float32 or int32, and differ in no other bytes than these.
Value sort_by_bytes(Value keys, bool descending, int first, int end) {
  const TensorType counts_type{DType::Int32, prim::Radix::shape_of_counts(keys.shape())};
  Value items = keys;
  for (int byte = first; byte < end; ++byte) {
    const prim::Radix pass{descending, byte};
    const Value counts = add_node(pass, counts_type, {items});
    const Value starts = scan(ReduceOp::Sum, counts, counts.rank() - 1) - counts;
    items = add_node(pass, {DType::Int64, keys.shape()}, {items, starts});
  }
  return items & 0xffffffff;
}

Value radix_sort(Value keys, bool descending) {
  const int last = keys.rank() - 1;
  switch (const DType dtype = keys.dtype()) {
    case DType::Float32:
    case DType::Int32: return sort_by_bytes(keys, descending, 0, 4);
    // Widening these leaves their lowest bytes zero.
    case DType::Float16: return sort_by_bytes(cast(keys, DType::Float32), descending, 1, 4);
    case DType::BFloat16: return sort_by_bytes(cast(keys, DType::Float32), descending, 2, 4);
    case DType::Int64: {
      const Value low = cast((keys & 0xffffffff) - 0x1p31, DType::Int32);
      const Value order = radix_sort(low, descending);
      const Value high = map(MapOp::ShiftRight, ops::take_along(keys, last, order), 32);
      return ops::take_along(order, last, radix_sort(cast(high, DType::Int32), descending));
    }
    default: {
      const Value wide = cast(keys, DType::Int32);
      return sort_by_bytes(wide - full_like(wide, lowest(dtype)), descending, 0,
                           static_cast<int>(size_of(dtype)));
    }
  }
}

Value sort_of_any_length(const prim::Sort& sort, Value keys, const Sizes& sizes) {
  // The last round merges however many runs there are, so a call may be longer still, but slowly.
  constexpr int64_t kExpectedLength = 1 << 18;
  const Expr length = keys.shape(-1);
  const int64_t planned = std::max(length.evaluate(sizes), std::min(length.max(), kExpectedLength));
  return std::min(sort.kept, length.max()) > kOneRound ? radix_sort(keys, sort.descending)
                                                       : sort_in_rounds(sort, keys, planned);
}

// A dynamic length gets a sort for each range of lengths. Each has a first axis of 1 within its
// range and of 0 outside, where its kernels do not run.
Value sort_by_length(const prim::Sort& sort, Value keys, const Shape& result, const Sizes& sizes) {
  const Expr length = keys.shape(-1);
  std::optional<Value> order;
  Expr is_longer = 1;
  for (const int64_t most : {kShortSpan, kOneRound, length.max()}) {
    const Expr is_own = is_longer * (most >= length.max() ? 1 : less(length, most + 1));
    is_longer = most >= length.max() ? 0 : less(most, length);
    if (is_own == 0) continue;
    Value own = keys;
    Coordinates place = axes_of(result);
    if (is_own != 1) {
      const Shape shape =
          joined(Shape{is_own}, part(keys.shape(), 0, keys.rank() - 1), Shape{min(length, most)});
      own = reindex(keys, shape, part(axes_of(shape), 1, keys.rank() + 1));
      place.insert(place.begin(), 0);
    }
    // Those that are kept, with their length in the words that its readers know.
    own = reindex(sort_of_any_length(sort, own, sizes), result, place, is_own);
    order = order ? *order | own : own;
  }
  return order.value();
}

}  // namespace

Graph split_long_sorts(const Graph& graph, const Settings& settings) {
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Sort>() || !site.on_gpu()) return site.unchanged();
    return sort_by_length(*site.node.as<prim::Sort>(), site.inputs[0], site.node.type.shape,
                          settings.sizes);
  });
}

}  // namespace pumice::passes
