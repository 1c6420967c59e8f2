// Operators that depend on the order of values.
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

constexpr const char* kNothingToChoose = "its input is empty, and it needs at least one element";

Values sort(const Call& call, int64_t dim) {
  const Value x = as_vector(call.tensor("self"));
  const int axis = wrap_axis(dim, x.rank());
  const Value order = argsort(x, axis, call.flag("descending"));
  const Shape& shape = call.tensor("self").shape();
  return {reshape(take_along(x, axis, order), shape), reshape(order, shape)};
}

Values top_k(const Call& call) {
  Value x = as_vector(call.tensor("self"));
  const int axis = call.axis("dim", x.rank());
  const Expr count = call.size("k");
  call.graph.require(less(-1, count), "a k that is not negative");
  x = with_at_least(x, axis, count, "its k is above the size of its input");
  if (call.tensor("self").rank() == 0)
    return {call.tensor("self"), full(call.graph, {}, {}, DType::Int64)};
  const bool largest = call.flag("largest");
  const Value order = count == 1 && largest ? position_of_extreme(ReduceOp::Max, x, axis)
                                            : argsort(x, axis, largest, count);
  return {take_along(x, axis, order), order};
}

// Gives, for each row of a tensor, an int64 position. The axis of the rows keeps size 1.
using Chooser = std::function<Value(Value, int, const Call&)>;

// Without a `dim`, these choose among all elements.
void define_choice(Table& table, std::string_view overloads, std::string_view schema,
                   const Chooser& choose) {
  table.define(overloads, schema, [=](const Call& call) {
    const Value self = call.tensor("self");
    Value x = call.given("dim") ? as_vector(self) : flattened(self);
    const int axis = call.given("dim") ? call.axis("dim", x.rank()) : 0;
    x = with_at_least(x, axis, 1, kNothingToChoose);
    const Value position = choose(x, axis, call);
    Shape shape;
    if (call.flag("keepdim") && self.rank() > 0) {
      shape = call.given("dim") ? position.shape() : Shape(self.rank(), 1);
    } else {
      shape = squeeze(position, {axis}).shape();
    }
    return Values{reshape(take_along(x, axis, position), shape), reshape(position, shape)};
  });
}

Value count_of(Value condition, int axis) { return sum(cast(condition, DType::Int32), {axis}); }

Value median_position(Value x, int axis, const Call& /*call*/) {
  const Value middle = slice(argsort(x, axis, false), axis, (x.shape(axis) - 1) / 2, 1);
  const Value has_nan = reduce(ReduceOp::Max, is_nan(x), {axis});
  return where(has_nan, position_of_extreme(ReduceOp::Max, x, axis), middle);
}

Value median_position_ignoring_nan(Value x, int axis, const Call& /*call*/) {
  return take_along(argsort(x, axis, false), axis, maximum(count_of(~is_nan(x), axis) - 1, 0) / 2);
}

// The smallest of the most frequent values, where it last occurs.
Value mode_position(Value x, int axis, const Call& /*call*/) {
  const Value order = argsort(x, axis, false);
  const Value sorted = take_along(x, axis, order);
  const Value own = positions_along(x, axis, DType::Int32);
  const Value run_start =
      scan(ReduceOp::Max, where(equals(sorted, pad(sorted, axis, 1, -1)), 0, own), axis);
  return take_along(order, axis, position_of_extreme(ReduceOp::Max, own - run_start, axis));
}

Value quantile(const Call& call, bool ignores_nan) {
  const Value self = call.tensor("self");
  Value x = call.given("dim") ? as_vector(self) : flattened(self);
  const int reduced = call.given("dim") ? call.axis("dim", x.rank()) : 0;
  const int axis = x.rank() - 1;
  x = move_axis(x, reduced, axis);
  x = with_at_least(x, axis, 1, kNothingToChoose);
  const Value q = call.operand("q", x.dtype());
  if (call["q"].as<Value>()) assert_all((q >= 0) & (q <= 1), "its q must be from 0 to 1");
  const Value sorted = take_along(x, axis, argsort(x, axis, false));
  const Value last = size_like(x, x.shape(axis) - 1);
  const Value missing = cast(count_of(is_nan(x), axis), x.dtype());
  // NaN sorts last, so the last rank gives it.
  const Value rank = ignores_nan ? flattened(q) * maximum(last - missing, 0)
                                 : where(missing > 0, last, flattened(q) * last);
  const auto at = [&](Value whole) { return take_along(sorted, axis, cast(whole, DType::Int32)); };
  const Value below = at(floor(rank));
  const Value above = at(ceil(rank));
  const std::string& method = call.text("interpolation");
  Value result = below + (above - below) * (rank - floor(rank));
  if (method == "lower" || method == "higher") result = method == "lower" ? below : above;
  if (method == "midpoint") result = below + (above - below) * 0.5;
  if (method == "nearest") result = at(map(MapOp::Round, rank));

  Shape shape = part(x.shape(), 0, axis);
  if (call.flag("keepdim") && self.rank() > 0) {
    shape.insert(shape.begin() + reduced, call.given("dim") ? 1 : self.rank(), 1);
  }
  return reshape(move_axis(result, axis, 0), joined(q.shape(), shape));
}

Value search_sorted(const Call& call) {
  const DType dtype = call.result_type({"sequence", "self"});
  const Value values = call.operand("self", dtype);
  Value sequence = call.operand("sequence", dtype);
  if (sequence.rank() == 0) fail("its sequence must have at least one axis");
  if (call.given("sorter"))
    sequence = take_along(sequence, sequence.rank() - 1, call.tensor("sorter"));
  const bool right = call.flag("right") || (call.given("side") && call.text("side") == "right");
  const Value places = search(sequence, sequence.rank() == 1 ? flattened(values) : values, right);
  return reshape(cast(places, call.flag("out_int32") ? DType::Int32 : DType::Int64),
                 values.shape());
}

// Whether each of the vector `x` is in the vector `set`.
Value is_member(Value x, Value set) {
  constexpr int64_t kFew = 64;
  if (std::min(x.shape(0).max(), set.shape(0).max()) <= kFew)
    return flattened(reduce(ReduceOp::Max, equals(unsqueeze(x, 1), set), {1}));
  const Value ordered = take(set, 0, argsort(set, 0, false));
  // NaN, which sorts last, would mislead the search.
  const Value sequence =
      is_floating(set.dtype()) ? where(is_nan(ordered), kInfinity, ordered) : ordered;
  const Value place = search(sequence, x, false);
  return (place < size_like(place, set.shape(0))) &
         equals(take(pad(ordered, 0, 0, 1), 0, place), x);
}

Value is_in(const Call& call) {
  DType dtype = call.result_type({"elements", "test_elements"});
  // A number that is looked for is not rounded to 16 bits.
  if (is_half(dtype) && !call["elements"].as<Value>()) dtype = DType::Float32;
  const Value x = call.operand("elements", dtype);
  const Value set = flattened(call.operand("test_elements", dtype));
  const Value found = reshape(is_member(flattened(x), set), x.shape());
  return call.flag("invert") ? ~found : found;
}

}  // namespace

Value position_of_extreme(ReduceOp op, Value x, int axis) {
  const Value best = reduce(op, x, {axis});
  const Value own = positions_along(x, axis, DType::Int32);
  const Value wins = is_nan(x) | (op == ReduceOp::Max ? x >= best : x <= best);
  const Value candidates = where(wins, own, size_like(own, x.shape(axis) - 1));
  return cast(reduce(ReduceOp::Min, candidates, {axis}), DType::Int64);
}

void define_sorting(Table& table) {
  using C = const Call&;
  const auto values_and_order = [](C call) { return sort(call, call.integer("dim")); };
  const auto order = [](C call) { return sort(call, call.integer("dim"))[1]; };
  table.define("sort", "self dim=-1 descending=False", values_and_order);
  table.define("sort.stable", "self stable dim=-1 descending=False", values_and_order);
  table.define("argsort", "self dim=-1 descending=False", order);
  table.define("argsort.stable", "self stable dim=-1 descending=False", order);
  table.define("msort", "self", [](C call) { return sort(call, 0)[0]; });
  table.define("topk", "self k dim=-1 largest=True sorted=True", top_k);

  constexpr std::string_view kAlongDim = "self dim=None keepdim=False";
  define_choice(table, "median median.dim", kAlongDim, median_position);
  define_choice(table, "nanmedian nanmedian.dim", kAlongDim, median_position_ignoring_nan);
  define_choice(table, "mode", "self dim=-1 keepdim=False", mode_position);
  define_choice(table, "kthvalue", "self k dim=-1 keepdim=False", [](Value x, int axis, C call) {
    const Expr k = call.size("k");
    call.graph.require(less(0, k), "a k of at least 1");
    x = with_at_least(x, axis, k, "its k is above the size of its input");
    return slice(argsort(x, axis, false, k), axis, k - 1, 1);
  });
  constexpr std::string_view kQuantile = "self q dim=None keepdim=False interpolation='linear'";
  table.define("quantile quantile.scalar", kQuantile, [](C call) { return quantile(call, false); });
  table.define("nanquantile nanquantile.scalar", kQuantile,
               [](C call) { return quantile(call, true); });

  table.define("searchsorted.Tensor searchsorted.Scalar",
               "sequence self out_int32=False right=False side=None sorter=None", search_sorted);
  table.define("bucketize.Tensor bucketize.Scalar", "self sequence out_int32=False right=False",
               search_sorted);
  table.define("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor",
               "elements test_elements assume_unique=False invert=False", is_in);
}

}  // namespace pumice::ops
