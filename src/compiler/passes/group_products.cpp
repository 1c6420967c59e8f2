// `weights[ids] @ x` would copy a matrix for each row. Sorted by id, the rows are runs that share
// one.
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"
#include "ops/functions.h"

namespace pumice::passes {
namespace {

struct Choice {
  Value matrices;  // [G, K, N]
  Value ids;       // [B]
  bool wraps_negative;
};

// If `x`, of rank 3, has a whole matrix of a stack at each position of its first axis.
std::optional<Choice> choice_in(Value x, Unit unit) {
  constexpr int64_t kLeastElements = 1024;  // of a matrix that is slower to copy than to sort for
  Graph& graph = *x.graph;
  const Value chosen{&graph, graph.base_of(x.id)};
  const auto* gather = chosen.node().as<prim::Gather>();
  if (!gather || !chosen.node().computes() || chosen.node().origin.unit != unit ||
      chosen.node().inputs.size() != 2 || gather->source.coordinates[0] ||
      (x.shape(1) * x.shape(2)).hint() < kLeastElements)
    return std::nullopt;
  const IndexMap place = graph.view_of_base(x.id);
  const IndexMap ids = graph.view_of_base(chosen.input(1).id).after(place);
  const Shape shape{chosen.input(0).shape(0), x.shape(1), x.shape(2)};
  Coordinates source{Expr::index(0, shape[0])};
  for (const auto& at : std::span(gather->source.coordinates).subspan(1)) {
    source.push_back(at.value().at(place.coordinates));
    if (source.back().uses_index(0)) return std::nullopt;
  }
  const auto is_for_rows = [](const Expr& at) { return at.indices() <= 1; };
  if (ids.valid != 1 || !std::ranges::all_of(ids.coordinates, is_for_rows)) return std::nullopt;
  return Choice{reindex(chosen.input(0), shape, source),
                reindex({&graph, graph.base_of(chosen.input(1).id)}, {x.shape(0)}, ids.coordinates),
                gather->source.wraps_negative};
}

Value times_chosen(Value rows, const Choice& choice) {
  const Value all = ops::count_up(*rows.graph, choice.matrices.shape(0), DType::Int32);
  const Value ids =
      gather(all, choice.ids.shape(), {{std::nullopt}, choice.wraps_negative}, {choice.ids});
  const Value order = argsort(ids, 0, false);
  const Value runs = cast(search(ops::take(ids, 0, order), all, true), DType::Int32);
  const Value sorted =
      reshape(ops::take(rows, 0, order), {rows.shape(0) * rows.shape(1), rows.shape(2)});
  const Value products =
      grouped_matmul(sorted, choice.matrices, runs * ops::size_like(runs, rows.shape(1)));
  const Value places = scatter(full_like(ids, {}), ops::positions_along(ids, 0, DType::Int32),
                               {{std::nullopt}}, {order});
  return ops::take(reshape(products, {rows.shape(0), rows.shape(1), products.shape(1)}), 0, places);
}

}  // namespace

Graph group_products(const Graph& graph) {
  return rewrite(graph, [&](const Site& site) {
    if (!site.node.is<prim::Matmul>() || !site.node.computes() || site.node.type.rank() != 3 ||
        !is_floating(site.node.type.dtype))
      return site.unchanged();
    const Values& in = site.inputs;
    const Unit unit = site.node.origin.unit;
    if (const auto choice = choice_in(in[1], unit)) return times_chosen(in[0], *choice);
    auto choice = choice_in(in[0], unit);
    if (!choice) return site.unchanged();
    choice->matrices = transpose(choice->matrices, 1, 2);
    return transpose(times_chosen(transpose(in[1], 1, 2), *choice), 1, 2);
  });
}

}  // namespace pumice::passes
