// A small, deep product gives each core a thin tile, and so much to read for its results. Cut along
// the depth, it has squarer tiles; the shares are added by whichever kernel reads them.
#include <algorithm>
#include <cmath>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "compiler/passes/shares.h"

namespace pumice::passes {
namespace {

// Whether elementwise work leads to a product that has taken over a norm.
bool feeds_folded_norm(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers,
                       NodeId id, int steps = 5) {
  return steps > 0 && std::ranges::any_of(consumers[id], [&](NodeId reader) {
           return reader != kNoNode && (graph[reader].normalizes() ||
                                        (graph[reader].is<prim::Map, prim::View>() &&
                                         feeds_folded_norm(graph, consumers, reader, steps - 1)));
         });
}

// Whether a norm along the columns follows, whose kernel adds the shares at no cost of its own.
bool feeds_norm(const Graph& graph, const std::vector<std::vector<NodeId>>& consumers, NodeId id,
                const TensorType& product, int steps = 8) {
  return steps > 0 && std::ranges::any_of(consumers[id], [&](NodeId reader) {
           if (reader == kNoNode || graph[reader].origin.unit != Unit::Gpu) return false;
           const TensorType& type = graph[id].type;
           if (const auto* reduction = graph[reader].as<prim::Reduce>())
             return reduction->axes == std::vector{type.rank() - 1} &&
                    type.shape.back() == product.shape.back();
           return graph[reader].is<prim::Map, prim::View>() &&
                  graph[reader].type.size() == product.size() &&
                  feeds_norm(graph, consumers, reader, product, steps - 1);
         });
}

int64_t best_shares(double results, int64_t depth, double element_bytes,
                    const DeviceProfile& profile, bool is_free) {
  const CostGroup cost{profile.costs, "split_depth"};
  const int cores = profile.cores;
  constexpr double kWidestTile = 80;
  constexpr int64_t kStep = 64;
  const auto reading = [&](int64_t shares) {
    const double side =
        std::clamp(std::sqrt(results * static_cast<double>(shares) / cores), 16.0, kWidestTile);
    const double tiles =
        std::max(results * static_cast<double>(shares) / cores / (side * side), 1.0);
    return tiles * 2 * side * static_cast<double>(depth) / static_cast<double>(shares) *
           element_bytes / cost("bytes_read");
  };
  std::pair<double, int64_t> best{reading(1) - cost("least_gain"), 1};
  for (const int64_t shares : {2, 3, 4, 6, 8, 9, 12}) {
    if (depth % (shares * kStep) != 0) continue;
    const double adding =
        results * static_cast<double>(shares) * element_bytes / cores / cost("share_bytes");
    best = std::min(best, {reading(shares) + adding + (is_free ? 0 : cost("dispatch")), shares});
  }
  return best.second;
}

}  // namespace

Graph split_depth(const Graph& graph, const DeviceProfile& profile, const Settings& settings) {
  constexpr int64_t kLeastRows = 8;
  const auto consumers = graph.consumers();
  return rewrite(graph, [&](const Site& site) {
    const TensorType& type = site.node.type;
    if (!site.node.is<prim::Matmul>() || !site.on_gpu() || site.node.multiplies_bytes() ||
        site.node.normalizes() || has_coded_weights(graph, site.node))
      return site.unchanged();
    const Expr rows = site.inputs[0].shape(-2);
    const Expr columns = type.shape.back();
    const Expr depth = site.inputs[0].shape(-1);
    if (!(type.size() * depth).is_constant() || type.size() != rows * columns ||
        rows.offset() < kLeastRows)
      return site.unchanged();
    const int64_t shares =
        best_shares(static_cast<double>(type.size().offset()), depth.offset(),
                    settings.rounds(site.node) || is_half(type.dtype) ? 2 : 4, profile,
                    feeds_norm(graph, consumers, site.id, type) &&
                        !feeds_folded_norm(graph, consumers, site.id));
    if (shares == 1) return site.unchanged();
    const Value parts =
        matmul(transpose(reshape(site.inputs[0], {rows, shares, depth / shares}), 0, 1),
               reshape(site.inputs[1], {shares, depth / shares, columns}));
    return cast(sum_of_shares(parts, 0, type.shape), type.dtype);
  });
}

}  // namespace pumice::passes
