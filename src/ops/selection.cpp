// Operators that pick positions by a running count. Most have a size that depends on data.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// How many of the elements up to each are set.
Value running_count(Value mask) {
  const bool is_short = mask.type().size().max() <= std::numeric_limits<int32_t>::max();
  return scan(ReduceOp::Sum,
              cast(flattened(cast(mask, DType::Bool)), is_short ? DType::Int32 : DType::Int64), 0);
}

// The positions of the first `count` that are set. Past the last, the size of the mask.
Value first_set_positions(Value running, const Expr& count) {
  return search(running, count_up(*running.graph, count, running.dtype()), true);
}

Values coordinates_of(Value positions, const Shape& shape) {
  Values coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    const Value extent = size_like(positions, shape[axis]);
    coordinates[axis] = axis == 0 ? positions : map(MapOp::Rem, positions, extent);
    positions = positions / extent;
  }
  return coordinates;
}

Value as_columns(Values coordinates, int rank) {
  for (Value& column : coordinates) column = unsqueeze(column, 1);
  return slice(concat(coordinates, 1), 1, 0, rank);
}

Value nonzero_static(const Call& call) {
  const Value x = as_vector(call.tensor("self"));
  const Value positions = first_set_positions(running_count(x), call.size("size"));
  return where(unsqueeze(positions < size_like(positions, x.type().size()), 1),
               as_columns(coordinates_of(positions, x.shape()), call.tensor("self").rank()),
               call.operand("fill_value", DType::Int64));
}

// For each element of the result, which of `counts` it repeats.
Value repeated_positions(const Call& call, Value counts) {
  assert_all(counts >= 0, "its repeats must not be negative");
  // One that is too large must not make the total wrap around.
  counts = clamp(cast(counts, DType::Int64), 0, int64_t{1} << 31);
  const Value total = reshape(sum(counts, {0}), {});
  const Expr length =
      call.given("output_size")
          ? call.size("output_size")
          : measure_share(total, std::numeric_limits<int32_t>::max(), counts.shape(0));
  if (call.given("output_size"))
    assert_all(equals(total, size_like(total, length)),
               "its repeats must add up to its output_size");
  return first_set_positions(scan(ReduceOp::Sum, cast(counts, DType::Int32), 0), length);
}

Value repeat_each(const Call& call) {
  const Value x =
      call.given("dim") ? as_vector(call.tensor("self")) : flattened(call.tensor("self"));
  const int axis = call.given("dim") ? call.axis("dim", x.rank()) : 0;
  if (call["repeats"].as<Value>())
    return take(x, axis,
                repeated_positions(call, broadcast_to(call.tensor("repeats"), {x.shape(axis)})));
  const Expr count = call.size("repeats");
  return remap_axis(x, axis, x.shape(axis) * count, [&](const Expr& i) { return i / count; });
}

// The cells of a grid whose coordinates ascend, in order. Their number follows from the sizes.
Value combinations(const Call& call) {
  const Value x = of_rank(call.tensor("self"), 1, "input");
  const int64_t r = call.integer("r");
  if (r < 0 || r > kMaxRank) fail("its r must be from 0 to {}", kMaxRank);
  if (r == 0) return full(call.graph, {0}, {}, x.dtype());
  const int gap = call.flag("with_replacement") ? 0 : 1;
  const Shape grid(r, x.shape(0));
  const Coordinates at = axes_of(grid);
  Expr ascends = 1;
  Expr count = 1;
  for (int i = 0; i < r; ++i) {
    if (i > 0) ascends = ascends * less(at[i - 1] + gap - 1, at[i]);
    count = count * max(gap == 1 ? x.shape(0) - i : x.shape(0) + i, 0) / (i + 1);
  }
  const Value cells =
      first_set_positions(running_count(iota(call.graph, grid, ascends, DType::Bool)), count);
  return take(x, 0, as_columns(coordinates_of(cells, grid), static_cast<int>(r)));
}

Value triangle_indices(const Call& call, bool is_upper) {
  const Shape shape{call.integer("row"), call.integer("col")};
  const int64_t first = call.integer("offset") + (is_upper ? 0 : 1);  // the diagonal that is upper
  const int64_t rows = shape[0].offset();
  const int64_t columns = shape[1].offset();
  const Value upper = from_diagonal_up(call.graph, shape, first);
  int64_t lower = 0;
  for (int64_t row = 0; columns > 0 && row < rows; ++row)
    lower += std::clamp<int64_t>(row + first, 0, columns);
  const Value cells = first_set_positions(running_count(is_upper ? upper : ~upper),
                                          is_upper ? rows * columns - lower : lower);
  return cast(transposed(as_columns(coordinates_of(cells, shape), 2)),
              call.dtype("dtype", DType::Int64));
}

}  // namespace

Value set_positions(Value mask) {
  Graph& graph = *mask.graph;
  if (mask.type().size() == 0) return full(graph, {0}, {}, DType::Int64);
  const std::pair key{mask.id, graph.current_predicate};
  if (!graph.selections.contains(key)) {
    const Value running = running_count(mask);
    const Value count =
        reshape(sum(cast(cast(mask, DType::Bool), running.dtype()), all_axes(mask)), {});
    const Expr size = mask.type().size();
    graph.selections[key] = first_set_positions(running, measure_share(count, size.max(), size)).id;
  }
  return {&graph, graph.selections.at(key)};
}

Values nonzero_coordinates(Value mask) {
  return coordinates_of(set_positions(mask), as_vector(mask).shape());
}

void define_selection(Table& table) {
  using C = const Call&;
  table.define("nonzero argwhere", "self", [](C call) {
    return as_columns(nonzero_coordinates(call.tensor("self")), call.tensor("self").rank());
  });
  table.define("nonzero_static", "self size fill_value=-1", nonzero_static);
  table.define("repeat_interleave.self_int repeat_interleave.self_Tensor",
               "self repeats dim=None output_size=None", repeat_each);
  table.define("repeat_interleave.Tensor", "repeats output_size=None", [](C call) {
    const Value counts = of_rank(call.tensor("repeats"), 1, "repeats");
    return cast(repeated_positions(call, counts), counts.dtype());
  });
  table.define("combinations", "self r=2 with_replacement=False", combinations);
  constexpr std::string_view kTriangle =
      "row col offset=0 dtype=None layout=None device=None pin_memory=None";
  table.define("tril_indices", kTriangle, [](C call) { return triangle_indices(call, false); });
  table.define("triu_indices", kTriangle, [](C call) { return triangle_indices(call, true); });
  table.define("nonzero_numpy where", "self",
               [](const Call& call) { return nonzero_coordinates(call.tensor("self")); });
  table.define("masked_select", "self mask", [](const Call& call) {
    const Shape shape =
        broadcast_shapes(call.graph, call.tensor("self").shape(), call.tensor("mask").shape());
    const Value positions = set_positions(broadcast_to(call.tensor("mask"), shape));
    const Value elements = reshape(broadcast_to(call.tensor("self"), shape), {product(shape)});
    // PyTorch's trace bounds the count by the size before broadcasting.
    const Expr bounded = less(positions.shape(0), call.tensor("self").type().size() + 1);
    if (!bounded.is_constant() && shape != call.tensor("self").shape())
      call.graph.idle_conditions.push_back(bounded);
    return gather(elements, positions.shape(), {{std::nullopt}}, {positions});
  });
}

}  // namespace pumice::ops
