// The checks that a model makes of its own sizes and values.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

bool is_idle(const Graph& graph, const Expr& condition) {
  return std::ranges::count(graph.idle_conditions, condition) > 0;
}

Results assert_true(const Call& call) {
  const auto* scalar = call["self"].as<Scalar>();
  if (scalar && is_idle(call.graph, scalar->numerator)) return {};
  const bool has_message = call.given("assert_msg") && !call.text("assert_msg").empty();
  assert_all(call.operand("self", DType::Bool),
             has_message ? call.text("assert_msg") : "an assertion of the model does not hold");
  return {};
}

Results constrain_range(const Call& call, std::optional<int64_t> least) {
  const Expr size = call.size("size");
  if (call.given("min")) least = call.integer("min");
  if (least && !is_idle(call.graph, less(*least, size + 1))) {
    assert_sizes(call.graph, 1 - less(size, *least),
                 fmt::format("a number is below its least value, {}", *least));
  }
  if (call.given("max")) {
    assert_sizes(call.graph, 1 - less(call.integer("max"), size),
                 fmt::format("a number is above its greatest value, {}", call.integer("max")));
  }
  return {};
}

}  // namespace

void assert_not_empty(Value x, const std::vector<int>& axes) {
  for (const int axis : axes) {
    assert_sizes(*x.graph, less(0, x.shape(axis)),
                 fmt::format("its dimension {} is empty, and it needs at least one element", axis));
  }
}

Value with_at_least(Value x, int axis, const Expr& count, std::string failure) {
  assert_sizes(*x.graph, less(count, x.shape(axis) + 1), std::move(failure));
  // The padding keeps a branch that is not taken inside its tensor.
  const bool is_refused_first =
      x.graph->current_predicate == kNoNode && x.shape(axis).max() >= count.min();
  return is_refused_first ? x : pad(x, axis, 0, max(count - x.shape(axis), 0));
}

void define_assertions(Table& table) {
  using C = const Call&;
  table.define("_assert_scalar _assert_async _assert_async.msg", "self assert_msg=None",
               assert_true);
  table.define("sym_constrain_range", "size min=None max=None",
               [](C call) { return constrain_range(call, std::nullopt); });
  table.define("sym_constrain_range_for_size", "size min=None max=None",
               [](C call) { return constrain_range(call, 0); });
  // Each result's type is compared with the trace already, and layouts are ours to choose.
  table.define("_assert_tensor_metadata",
               "a size=None stride=None dtype=None device=None layout=None",
               [](C) { return Results(); });
}

}  // namespace pumice::ops
