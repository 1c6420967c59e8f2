#include "kernels/products/product.h"

#include "embedded_glsl.h"
#include "kernels/building/half_range.h"
#include "kernels/glsl/holes.h"
#include "kernels/products/matrix_units.h"

namespace pumice::templates {

bool is_checked_at_load(const Graph& graph, NodeId id) {
  const Node& base = graph[graph.base_of(id)];
  return base.is<prim::Decode>() && base.computes() && graph[base.inputs.back()].is_constant;
}

bool is_weight(const Graph& graph, NodeId id) {
  const Node& base = graph[graph.base_of(id)];
  return base.is_constant || base.is<prim::Decode>();
}

Kernel outline_product(const Template& kind, const KernelBuilder& builder, const Group& group,
                       bool may_use_matrix_units) {
  const Node& anchor = builder.graph[group.anchor];
  const Shape& shape = anchor.type.shape;
  const int rank = anchor.type.rank();
  Kernel kernel{.kind = &kind,
                .root = group.root,
                .anchor = group.anchor,
                .features = builder.features,
                .batch = product(part(shape, 0, rank - 2)),
                .rows = shape[rank - 2],
                .columns = shape.back(),
                .depth = builder.graph[anchor.inputs[0]].type.shape.back(),
                .columns_per_result = group.columns_per_result,
                .primitive = anchor.primitive};
  if (is_grouped(kernel)) kernel.keys = builder.graph[anchor.inputs[2]].type.size();
  const DType operands = anchor.multiplies_halves ? builder.graph.half_dtype : anchor.type.dtype;
  kernel.uses_matrix_units =
      may_use_matrix_units && has_matrix_units_for(operands, builder.features);
  if (kernel.uses_matrix_units) kernel.operand_dtype = operands;
  if (anchor.multiplies_bytes()) kernel.operand_dtype = DType::Int8;
  kernel.operand_lanes = kVectorBytes / static_cast<int>(size_of(kernel.operand_dtype));
  kernel.weight_lanes = kernel.operand_lanes;
  kernel.flops = 2 * kernel.batch * kernel.rows * kernel.columns * kernel.depth;
  return kernel;
}

void fill_product(Kernel& kernel, const KernelBuilder& builder, const Group& group,
                  const Destinations& destinations, int most_lanes) {
  const Graph& graph = builder.graph;
  const Node& anchor = graph[group.anchor];
  const int rank = anchor.type.rank();
  const Shape leading = part(anchor.type.shape, 0, rank - 2);
  Inliner inliner = builder.inliner(group, kernel);
  inliner.rounds_to_half = group.columns.empty();
  inliner.column = {with_lanes(index_id::kColumn, kernel.depth, kernel.operand_lanes)};

  const Coordinates batch = unflatten(Expr::index(index_id::kBatch, kernel.batch), leading);
  const Expr run = Expr::index(index_id::kBatch, kernel.keys);
  const auto add_operand = [&](NodeId id, bool transposed) {
    const Shape& own = graph[id].type.shape;
    const Expr& depth = own.end()[transposed ? -2 : -1];
    const Expr row = Expr::index(index_id::kRow, own.end()[transposed ? -1 : -2]);
    const int lanes = transposed ? kernel.weight_lanes : kernel.operand_lanes;
    const Expr column = depth == 1 && !is_floating(graph[id].type.dtype)
                            ? 0
                            : with_lanes(index_id::kColumn, depth, lanes);
    const Coordinates at = joined(transposed && is_grouped(kernel) ? Coordinates{run} : batch,
                                  transposed ? Coordinates{column, row} : Coordinates{row, column});
    kernel.operands.push_back(inliner.value_or_zero(id, at, less(column, depth)));
  };
  for (size_t i = 0; i < (is_grouped(kernel) ? 2 : anchor.inputs.size()); ++i) {
    const NodeId base = graph.base_of(anchor.inputs[i]);
    const bool is_rounded = anchor.multiplies_halves && i < prim::Attention::kFactors;
    inliner.multiplied = is_rounded && graph[base].has_half_copy ? base : kNoNode;
    add_operand(anchor.inputs[i], !anchor.is<prim::Attention>() && i == 1);
    if (is_rounded && kernel.operand_dtype == DType::Float16 &&
        !is_checked_at_load(graph, anchor.inputs[i]) &&
        !is_in_half_range(kernel, kernel.operands.back(), builder.buffers))
      kernel.watched_operands.push_back(kernel.operands.back());
  }
  inliner.multiplied = kNoNode;
  inliner.rounds_to_half = true;
  if (is_grouped(kernel)) kernel.operands.push_back(inliner.value(anchor.inputs[2], {run}));

  kernel.lanes = lanes_dividing(kernel.columns, most_lanes);
  const Expr results = kernel.columns / group.columns_per_result;
  const Coordinates at = joined(
      batch,
      Coordinates{Expr::index(index_id::kRow, kernel.rows),
                  with_lanes(index_id::kColumn, results, kernel.lanes / group.columns_per_result)});
  inliner.result_number = [&](const Coordinates& own) { return own.back() % kernel.lanes; };
  builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
}

Expr product_grid(const Kernel& kernel, const Tile& tile) {
  return kernel.batch * ceil_div(kernel.rows, tile.rows) * ceil_div(kernel.columns, tile.columns);
}

std::string row_definitions(const Kernel& kernel, glsl::Memory& memory) {
  using glsl::define;
  if (!is_grouped(kernel)) {
    return define("GROUPED", 0) + define("END_ROW", "ROWS") +
           define("HAS_WHOLE_ROW_TILES", "(ROWS % TILE_ROWS == 0)") +
           define("ROW_TILES", "DIVIDE(ROWS + TILE_ROWS - 1, TILE_ROWS)");
  }
  return define("GROUPED", 1) + glsl::define_extent(kernel, memory, "RUNS", kernel.keys) +
         glsl::element_function(kernel, memory, "load_end", kernel.operands[2]) + embedded::groups;
}

}  // namespace pumice::templates
