// Updates that are combined into one element take turns. Dealt out among several copies of the
// result, which a reduction then joins, they do not crowd.
#include <algorithm>

#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// The place of each update among those that only the indices tell apart.
Expr turn_of(const IndirectMap& target, const Shape& updates) {
  uint64_t mapped = 0;
  for (const std::optional<Expr>& at : target.coordinates) mapped |= at ? at->indices() : 0;
  Expr turn = 0;
  for (int axis = 0; axis < std::ssize(updates); ++axis) {
    if ((mapped >> axis & 1) == 0) turn = turn * updates[axis] + axes_of(updates)[axis];
  }
  return turn;
}

}  // namespace

Graph spread_scatters(const Graph& graph, const Settings& settings) {
  constexpr int64_t kManyUpdates = 1 << 16;
  constexpr int64_t kUpdatesForEach = 32;
  constexpr int64_t kMostElements = 1 << 18;  // in all the copies
  constexpr int64_t kMostWidened = 1 << 22;
  return rewrite(graph, [&](const Site& site) {
    const auto* scatters = site.node.as<prim::Scatter>();
    const DType dtype = site.node.type.dtype;
    if (!scatters || !scatters->combine || !site.on_gpu() || dtype == DType::Bool ||
        site.node.type.rank() >= kMaxRank - 2)
      return site.unchanged();
    const Value base = site.inputs[0];
    const Value updates = site.inputs[1];
    const Expr count = updates.type().size();
    const Expr size = max(base.type().size(), 1);
    const Expr copies = max(min(count / kUpdatesForEach, kMostElements) / size, 1);
    // A part of a word can only be swapped until no other thread has come between.
    const bool is_narrow = size_of(dtype) < size_of(DType::Float32);
    const Sizes& sizes = settings.sizes;
    if (count.evaluate(sizes) < kManyUpdates ||
        size.evaluate(sizes) > std::min(count.evaluate(sizes), kMostWidened) ||
        (copies.evaluate(sizes) == 1 && !is_narrow))
      return site.unchanged();

    const ReduceOp op = *scatters->combine;
    const DType word = is_floating(dtype) ? DType::Float32 : DType::Int32;
    const DType wide = is_narrow ? word : dtype;
    IndirectMap target = scatters->target;
    // Skewed, so that indices with a period do not keep to one copy.
    const Expr turn = turn_of(target, updates.shape());
    target.coordinates.insert(target.coordinates.begin(), (turn + turn / copies) % copies);
    const Value empty =
        full(*base.graph, joined(Shape{copies}, base.shape()), identity_of(op, wide), wide);
    const Values indices(site.inputs.begin() + 2, site.inputs.end());
    const Value apart = scatter(empty, cast(updates, wide), std::move(target), indices, op);
    const Value totals = squeeze(reduce(op, apart, {0}), {0});
    return cast(map(step_of(op), cast(base, wide), totals), dtype);
  });
}

}  // namespace pumice::passes
