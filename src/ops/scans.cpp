// Running totals and differences along one axis.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Lowering running_total(ReduceOp op) {
  return [op](const Call& call) {
    const DType own = call.tensor("self").dtype();
    const DType dtype = call.dtype("dtype", is_floating(own) ? own : DType::Int64);
    const Value x = call.operand("self", dtype);
    return cast(scan(op, is_floating(dtype) ? widen(x) : x, call.axis("dim", x.rank())), dtype);
  };
}

// The position is that of the latest element to equal the extreme.
Lowering running_extreme(ReduceOp op) {
  return [op](const Call& call) {
    const Value x = as_vector(call.tensor("self"));
    const int axis = call.axis("dim", x.rank());
    const Value best = scan(op, x, axis);
    const Value leads =
        where(is_nan(x) | equals(x, best), positions_along(x, axis, DType::Int32), 0);
    const Shape& shape = call.tensor("self").shape();
    return Values{reshape(best, shape),
                  reshape(cast(scan(ReduceOp::Max, leads, axis), DType::Int64), shape)};
  };
}

// No one shift suits every prefix, so this doubles the span that each element covers.
Value log_cumulative_sum_exp(const Call& call) {
  constexpr int64_t kLongest = int64_t{1} << 31;
  const Value self = call.tensor("self");
  Value x = widen(as_vector(self));
  const int axis = call.axis("dim", x.rank());
  for (int64_t span = 1; span < std::min(x.shape(axis).max(), kLongest); span *= 2) {
    x = log_add_exp(x, pad(x, axis, span, -span, -kInfinity));
  }
  return reshape(cast(x, self.dtype()), self.shape());
}

// Each element but the last, and each but the first.
std::pair<Value, Value> neighbours(Value x, int axis) {
  const Expr length = max(x.shape(axis) - 1, 0);
  return {slice(x, axis, 0, length), slice(x, axis, 1, length)};
}

Value differences(const Call& call) {
  constexpr int64_t kHighestOrder = 1 << 10;
  const int64_t order = call.integer("n");
  if (order < 0 || order > kHighestOrder) fail("its n must be from 0 to {}", kHighestOrder);
  if (order == 0) return call.tensor("self");
  Bound::List parts;
  for (const char* name : {"prepend", "self", "append"}) {
    if (call.given(name)) parts.push_back(call[name]);
  }
  Value x = invoke(call.graph, "cat", {{parts}, call["dim"]})[0];
  for (int64_t i = 0; i < order; ++i) {
    const auto [before, after] = neighbours(x, call.axis("dim", x.rank()));
    x = map(x.dtype() == DType::Bool ? MapOp::Xor : MapOp::Sub, after, before);
  }
  return x;
}

Value trapezoid(const Call& call, bool cumulative) {
  const DType dtype = floating(call.result_type({"y", "x"}));
  const Value y = widen(call.operand("y", dtype));
  const int axis = call.axis("dim", y.rank());
  Value width = call.operand(call.given("x") ? "x" : "dx", y.dtype());
  if (call.given("x")) {
    if (width.rank() == 1) width = along(width, axis, y.rank());
    while (width.rank() < y.rank()) width = unsqueeze(width, 0);
    const auto [left, right] = neighbours(width, axis);
    width = right - left;
  }
  const auto [left, right] = neighbours(y, axis);
  const Value areas = (left + right) * width * 0.5;
  return cast(cumulative ? scan(ReduceOp::Sum, areas, axis) : squeeze(sum(areas, {axis}), {axis}),
              dtype);
}

// Along one axis. `spacing` is a step, or the coordinates of the samples.
Value slopes(Value y, int axis, Value spacing, bool has_curved_edges) {
  const Expr n = y.shape(axis);
  y.graph->require(less(has_curved_edges ? 2 : 1, n), "more samples than its edge_order");
  const auto run = [&](Value x, const Expr& first, const Expr& count) {
    return slice(x, axis, first, count);
  };
  Shape shape(y.rank(), 1);
  shape[axis] = n - 1;
  Value steps = spacing.rank() == 0 ? broadcast_to(spacing, shape) : along(spacing, axis, y.rank());
  if (spacing.rank() != 0) steps = run(steps, 1, n - 1) - run(steps, 0, n - 1);
  const Value chords = (run(y, 1, n - 1) - run(y, 0, n - 1)) / steps;
  const Value before = run(steps, 0, n - 2);
  const Value after = run(steps, 1, n - 2);
  // Half the curvature of the parabola through each three samples.
  const Value bends = (run(chords, 1, n - 2) - run(chords, 0, n - 2)) / (before + after);
  Value first = run(chords, 0, 1);
  Value last = run(chords, n - 2, 1);
  if (has_curved_edges) {
    first = first - run(bends * before, 0, 1);
    last = last + run(bends * after, n - 3, 1);
  }
  return concat({first, run(chords, 0, n - 2) + bends * before, last}, axis);
}

Values gradient(const Call& call) {
  const Value y = widen(call.tensor("self"));
  Values results;
  for (const int axis : call.given("dim") ? call.axes("dim", y.rank()) : all_axes(y)) {
    const auto* each = call["spacing"].as<Bound::List>();
    const Bound spacing =
        each ? each->at(results.size()) : (call.given("spacing") ? call["spacing"] : Bound{1.0});
    const Value own =
        slopes(y, axis, value_of(call.graph, spacing, y.dtype()), call.integer("edge_order") == 2);
    results.push_back(cast(own, floating(call.tensor("self").dtype())));
  }
  return results;
}

}  // namespace

void define_scans(Table& table) {
  table.define(
      "gradient.scalarint gradient.scalararray gradient.array gradient.scalarrayint "
      "gradient.scalarrayarray "
      "gradient.tensorarrayint gradient.tensorarray",
      "self spacing=None dim=None edge_order=1", gradient);
  table.define("cumsum", "self dim dtype=None", running_total(ReduceOp::Sum));
  table.define("cumprod", "self dim dtype=None", running_total(ReduceOp::Product));
  table.define("cummax", "self dim", running_extreme(ReduceOp::Max));
  table.define("cummin", "self dim", running_extreme(ReduceOp::Min));
  table.define("logcumsumexp", "self dim", log_cumulative_sum_exp);
  table.define("diff", "self n=1 dim=-1 prepend=None append=None", differences);
  constexpr std::string_view kTrapezoid = "y x=None dx=1 dim=-1";
  table.define("trapezoid.x trapezoid.dx trapz.x trapz.dx", kTrapezoid,
               [](const Call& call) { return trapezoid(call, false); });
  table.define("cumulative_trapezoid.x cumulative_trapezoid.dx", kTrapezoid,
               [](const Call& call) { return trapezoid(call, true); });
}

}  // namespace pumice::ops
