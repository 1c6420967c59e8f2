#include <algorithm>

#include "compiler/passes/coded_weights.h"
#include "compiler/passes/half_precision.h"
#include "compiler/passes/rewrite.h"

namespace pumice::passes {
namespace {

// The parts of a constant along `axis`, each stored by itself. Just the constant, if it fits.
Values parts_of(Value weights, int axis, int64_t most_bytes, bool halved) {
  int64_t bytes = weights.type().nbytes().hint() / (halved ? 2 : 1);
  // Few bindings may have to hold the scales beside the codes.
  if (const auto* how = decode_under(*weights.graph, weights.id))
    bytes = ceil_div(weights.type().size().hint() * (how->format.code_bits + 8), 8);
  const int64_t stored = (*weights.graph)[weights.graph->base_of(weights.id)].type.nbytes().hint();
  if (!weights.node().is_constant || std::min(bytes, stored) <= most_bytes) return {weights};
  const int64_t rows = weights.shape(axis).offset();
  // A little short of the limit, to leave room for padding.
  const int64_t fitting =
      (most_bytes - most_bytes / 16) / ceil_div(bytes, rows) / kVectorHalves * kVectorHalves;
  if (fitting == 0) return {weights};
  const int64_t step = round_up(ceil_div(rows, ceil_div(rows, fitting)), kVectorHalves);
  // One view in place of a chain, so that the parts of a tied weight are equal nodes for both uses.
  const IndexMap map = weights.graph->view_of_base(weights.id);
  if (map.valid == 1)
    weights = reindex({weights.graph, weights.graph->base_of(weights.id)}, weights.shape(),
                      map.coordinates);
  Values parts;
  for (int64_t start = 0; start < rows; start += step)
    parts.push_back(copy(slice(weights, axis, start, std::min(step, rows - start))));
  return parts;
}

// Each part is read at the nearest row that it has, and the right one is kept.
Value gather_from_parts(const Site& site, const Values& parts) {
  const IndirectMap& source = site.node.as<prim::Gather>()->source;
  const Shape& shape = site.node.type.shape;
  const Expr rows = site.inputs[0].shape(0);
  const Value row_numbers = iota(site.graph, {rows}, Expr::index(0, rows), DType::Int32);
  const Value row =
      gather(row_numbers, shape, {{std::nullopt}, source.wraps_negative}, {site.inputs[1]});
  Values indices = part(site.inputs, 1, static_cast<int>(site.inputs.size()));
  std::optional<Value> result;
  double start = 0;
  for (const Value table : parts) {
    const auto length = static_cast<double>(table.shape(0).offset());
    indices[0] = minimum(maximum(row - start, 0), length - 1);
    const Value found = gather(table, shape, source, indices);
    result = result ? where(row >= start, found, *result) : found;
    start += length;
  }
  return result.value();
}

}  // namespace

Graph split_large_weights(const Graph& graph, const DeviceProfile& profile,
                          const Settings& settings) {
  const std::set<NodeId> tied = find_tied_tables(graph, settings);
  const int64_t most_bytes =
      std::min(profile.limits.binding_bytes, profile.limits.allocation_bytes);
  return rewrite(graph, [&](const Site& site) {
    if (!site.on_gpu()) return site.unchanged();
    if (const auto* lookup = site.node.as<prim::Gather>();
        lookup && !lookup->source.coordinates[0]) {
      const Values parts = parts_of(site.inputs[0], 0, most_bytes,
                                    tied.contains(graph.base_of(site.node.inputs[0])));
      if (parts.size() > 1) return gather_from_parts(site, parts);
    } else if (site.node.is<prim::Matmul, prim::GroupedMatmul>() &&
               site.inputs[1].node().is_constant) {
      const int last = site.inputs[1].rank() - 1;
      Values parts = parts_of(transpose(site.inputs[1], last - 1, last), last - 1, most_bytes,
                              settings.rounds(site.node));
      if (parts.size() == 1) return site.unchanged();
      for (Value& piece : parts) {
        piece = transpose(piece, last - 1, last);
        piece = site.node.is<prim::Matmul>()
                    ? matmul(site.inputs[0], piece, *site.node.as<prim::Matmul>())
                    : grouped_matmul(site.inputs[0], piece, site.inputs[2]);
      }
      return concat(parts, site.node.type.rank() - 1);
    }
    return site.unchanged();
  });
}

}  // namespace pumice::passes
