// Distinct values and slices: those that differ from their neighbour, once they are in order.
#include "ops/functions.h"
#include "ops/repeat.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// A stable sort by each column, from the last to the first.
Value order_of_rows(Value rows) {
  constexpr int64_t kFewColumns = 8;
  const auto refined = [](Value order, Value column) {
    return take(order, 0, argsort(take(column, 0, order), 0, false));
  };
  const Expr columns = rows.shape(1);
  Value order = count_up(*rows.graph, rows.shape(0), DType::Int64);
  if (columns.is_constant() && columns.offset() <= kFewColumns) {
    for (int64_t i = columns.offset(); i-- > 0;) order = refined(order, select(rows, 1, i));
    return order;
  }
  const Value count = size_like(order, columns);
  return repeat_while(count > 0, {order, count}, {rows}, [&](const Values& own) {
    const Value column = own[1] - 1;
    return Values{column > 0, refined(own[0], take(own[2], 1, column)), column};
  })[0];
}

Values unique(const Call& call, bool sorts) {
  Graph& graph = call.graph;
  const Value self = call.tensor("self");
  const int axis = call.given("dim") ? call.axis("dim", self.rank()) : 0;
  const Value x = call.given("dim") ? move_axis(as_vector(self), axis, 0) : flattened(self);
  const Expr length = x.shape(0);
  const Value rows = reshape(x, {length, product(part(x.shape(), 1, x.rank()))});
  const Value own = count_up(graph, length, DType::Int64);
  const Value order = sorts ? order_of_rows(rows) : own;
  const Value sorted = take(rows, 0, order);
  const Value differs = reduce(ReduceOp::Max, ~equals(sorted, pad(sorted, 0, 1, -1)), {1});
  const Value is_first = flattened(differs) | equals(own, 0);
  const Value starts = set_positions(is_first);
  const Value values = move_axis(take(x, 0, take(order, 0, starts)), 0, axis);

  const Value group = cast(scan(ReduceOp::Sum, cast(is_first, DType::Int32), 0) - 1, DType::Int64);
  const Value inverse =
      sorts ? scatter(full_like(own, {}), group, {{std::nullopt}}, {order}) : group;
  const Value next = pad(starts, 0, -1, 1);  // and 0 after the last
  return {values, call.given("dim") ? inverse : reshape(inverse, self.shape()),
          where(next > 0, next, size_like(next, length)) - starts};
}

}  // namespace

void define_unique(Table& table) {
  const auto sorted = [](const Call& call) { return unique(call, true); };
  const auto consecutive = [](const Call& call) { return unique(call, false); };
  table.define("_unique _unique2", "self sorted=True return_inverse=False return_counts=False",
               sorted);
  table.define("unique_dim", "self dim sorted=True return_inverse=False return_counts=False",
               sorted);
  table.define("unique_consecutive", "self return_inverse=False return_counts=False dim=None",
               consecutive);
  table.define("unique_dim_consecutive", "self dim return_inverse=False return_counts=False",
               consecutive);
}

}  // namespace pumice::ops
