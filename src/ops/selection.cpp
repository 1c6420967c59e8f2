// Operators whose results have a size that depends on data.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The row-major positions of the elements that are set. Each goes to the place that a running
// count gives it, and the others to one spare place at the end.
Value set_positions(Value mask) {
  Graph& graph = *mask.graph;
  const Expr size = mask.type().size();
  const Value is_set = reshape(cast(mask, DType::Bool), {size});
  const Value ones = cast(is_set, DType::Int64);
  const Expr count = measure(reshape(sum(ones, {0}), {}), 0, std::max<int64_t>(size.max(), 2));
  const Value place =
      where(is_set, scan(ReduceOp::Sum, ones, 0) - 1, iota(graph, {}, size, DType::Int64));
  const Value positions = iota(graph, {size}, Expr::index(0, size), DType::Int64);
  return slice(
      scatter(full(graph, {size + 1}, {}, DType::Int64), positions, {{std::nullopt}}, {place}), 0,
      0, count);
}

}  // namespace

Values nonzero_coordinates(Value mask) {
  if (mask.rank() == 0) mask = unsqueeze(mask, 0);
  Value rest = set_positions(mask);
  Values coordinates(mask.rank());
  for (int axis = mask.rank() - 1; axis >= 0; --axis) {
    const Value extent = iota(*mask.graph, {}, mask.shape(axis), DType::Int64);
    coordinates[axis] = map(MapOp::Rem, rest, extent);
    rest = rest / extent;
  }
  return coordinates;
}

void define_selection(Table& table) {
  table.define("nonzero argwhere", "self", [](const Call& call) {
    Values columns = nonzero_coordinates(call.tensor("self"));
    for (Value& column : columns) column = unsqueeze(column, 1);
    return slice(concat(columns, 1), 1, 0, call.tensor("self").rank());
  });
  table.define("nonzero_numpy where", "self",
               [](const Call& call) { return nonzero_coordinates(call.tensor("self")); });
  table.define("masked_select", "self mask", [](const Call& call) {
    const Shape shape =
        broadcast_shapes(call.graph, call.tensor("self").shape(), call.tensor("mask").shape());
    const Value positions = set_positions(broadcast_to(call.tensor("mask"), shape));
    const Value elements = reshape(broadcast_to(call.tensor("self"), shape), {product(shape)});
    return gather(elements, positions.shape(), {{std::nullopt}}, {positions});
  });
}

}  // namespace pumice::ops
