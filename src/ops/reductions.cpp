#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Reduction = std::function<Value(Value, const std::vector<int>&, const Call&)>;

void define_reduction(Table& table, std::string_view overloads, std::string_view schema,
                      const Reduction& reduction) {
  table.define(overloads, schema, [=](const Call& call) {
    const Value x = call.tensor("self");
    const std::vector<int> axes = reduced_axes(call, x.rank());
    return drop_reduced(call, reduction(x, axes, call), axes);
  });
}

Expr count_along(Value x, const std::vector<int>& axes) {
  Expr count = 1;
  for (const int axis : axes) count = count * x.shape(axis);
  return count;
}

Reduction accumulating(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call& call) {
    const DType dtype = call.dtype("dtype", is_floating(x.dtype()) ? x.dtype() : DType::Int64);
    x = cast(x, dtype);
    return cast(reduce(op, is_floating(dtype) ? widen(x) : x, axes), dtype);
  };
}

Reduction extreme(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call&) {
    assert_not_empty(x, axes);
    return reduce(op, x, axes);
  };
}

// Unlike the others, these take an empty list to mean no axis.
Lowering logical(ReduceOp op) {
  return [op](const Call& call) {
    const Value x = call.tensor("self");
    const std::vector<int> axes = call.given("dim") ? call.axes("dim", x.rank()) : all_axes(x);
    const Value result = drop_reduced(call, reduce(op, cast(x, DType::Bool), axes), axes);
    return x.dtype() == DType::UInt8 ? cast(result, DType::UInt8) : result;
  };
}

// Without a `dim`, the position is in the flattened tensor.
Reduction position(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call&) {
    assert_not_empty(x, axes);
    if (axes.size() == 1) return position_of_extreme(op, x, axes[0]);
    return reshape(position_of_extreme(op, flattened(x), 0), Shape(x.rank(), 1));
  };
}

Lowering both(const Reduction& first, const Reduction& second) {
  return [=](const Call& call) {
    const Value x = call.tensor("self");
    const std::vector<int> axes = reduced_axes(call, x.rank());
    return Values{drop_reduced(call, first(x, axes, call), axes),
                  drop_reduced(call, second(x, axes, call), axes)};
  };
}

Value average(Value x, const std::vector<int>& axes, const Call& call) {
  const DType dtype = call.dtype("dtype", x.dtype());
  return cast(mean(widen(cast(x, dtype)), axes), dtype);
}

Reduction spread(bool root) {
  return [root](Value x, const std::vector<int>& axes, const Call& call) {
    double correction = call.given("unbiased") && !call.flag("unbiased") ? 0 : 1;
    if (call.given("correction")) correction = call.real("correction");
    const Value centred = widen(x) - mean(widen(x), axes);
    const Value freedom = maximum(size_like(centred, count_along(x, axes)) - correction, 0);
    const Value variance = sum(centred * centred, axes) / freedom;
    return cast(root ? sqrt(variance) : variance, x.dtype());
  };
}

Value log_sum_exp(Value x, const std::vector<int>& axes, const Call& /*call*/) {
  const Value largest = reduce(ReduceOp::Max, widen(x), axes);
  const Value shift = where(is_infinite(largest), 0, largest);
  return cast(log(sum(exp(widen(x) - shift), axes)) + shift, floating(x.dtype()));
}

Value sum_ignoring_nan(Value x, const std::vector<int>& axes, const Call& call) {
  return accumulating(ReduceOp::Sum)(where(is_nan(x), 0, x), axes, call);
}

Value mean_ignoring_nan(Value x, const std::vector<int>& axes, const Call& call) {
  const DType dtype = call.dtype("dtype", x.dtype());
  x = widen(cast(x, dtype));
  return cast(sum(where(is_nan(x), 0, x), axes) / sum(cast(~is_nan(x), x.dtype()), axes), dtype);
}

Value sum_to_size(const Call& call) {
  const Value x = call.tensor("self");
  const Shape shape = call.sizes("size");
  if (shape == x.shape()) return x;
  const int added = x.rank() - static_cast<int>(shape.size());
  std::vector<int> axes = all_axes(x);
  std::erase_if(axes, [&](int axis) { return axis >= added && shape[axis - added] != 1; });
  const Value total = reshape(accumulating(ReduceOp::Sum)(x, axes, call), shape);
  return product(shape) == x.type().size() ? copy(total) : total;
}

}  // namespace

std::vector<int> reduced_axes(const Call& call, int rank) {
  std::vector<int> axes = call.given("dim") ? call.axes("dim", rank) : std::vector<int>();
  std::vector<int> sorted = axes;
  std::ranges::sort(sorted);
  if (std::ranges::adjacent_find(sorted) != sorted.end()) fail("its dim names an axis twice");
  return axes.empty() ? axis_range(0, rank) : axes;
}

Value mean(Value x, const std::vector<int>& axes) {
  return sum(x, axes) / size_like(x, count_along(x, axes));
}

void define_reductions(Table& table) {
  constexpr std::string_view kWithDtype = "self dim=None keepdim=False dtype=None";
  constexpr std::string_view kPlain = "self dim=None keepdim=False";
  define_reduction(table, "sum sum.dim_IntList", kWithDtype, accumulating(ReduceOp::Sum));
  define_reduction(table, "prod prod.dim_int", kWithDtype, accumulating(ReduceOp::Product));
  define_reduction(table, "mean mean.dim", kWithDtype, average);
  define_reduction(table, "nansum", kWithDtype, sum_ignoring_nan);
  define_reduction(table, "nanmean", kWithDtype, mean_ignoring_nan);
  define_reduction(table, "logsumexp special_logsumexp", kPlain, log_sum_exp);
  define_reduction(table, "count_nonzero count_nonzero.dim_IntList", "self dim=None",
                   [](Value x, const std::vector<int>& axes, const Call&) {
                     return sum(cast(cast(x, DType::Bool), DType::Int64), axes);
                   });
  table.define("sum_to_size", "self size", sum_to_size, Aliasing::Always);
  table.define("trace", "self", [](const Call& call) {
    return reshape(accumulating(ReduceOp::Sum)(diagonal(call.tensor("self"), 0, 0, 1), {0}, call),
                   {});
  });
  table.define("any any.dim any.dims _is_any_true", kPlain, logical(ReduceOp::Max));
  table.define("all all.dim all.dims _is_all_true", kPlain, logical(ReduceOp::Min));

  for (const auto& [name, op] : {std::pair{"max", ReduceOp::Max}, {"min", ReduceOp::Min}}) {
    define_reduction(table, fmt::format("a{0} {0}", name), kPlain, extreme(op));
    define_reduction(table, fmt::format("arg{}", name), kPlain, position(op));
    table.define(fmt::format("{}.dim", name), kPlain, both(extreme(op), position(op)));
  }
  table.define("aminmax", kPlain, both(extreme(ReduceOp::Min), extreme(ReduceOp::Max)));

  for (const auto& [overload, schema] :
       {std::pair{"default", "self unbiased=True"},
        {"dim", "self dim unbiased=True keepdim=False"},
        {"correction", "self dim=None correction=None keepdim=False"}}) {
    for (const auto& [name, root] : {std::pair{"var", false}, {"std", true}}) {
      define_reduction(table, fmt::format("{}.{}", name, overload), schema, spread(root));
      table.define(fmt::format("{}_mean.{}", name, overload), schema, both(spread(root), average));
    }
  }
}

}  // namespace pumice::ops
