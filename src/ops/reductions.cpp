#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Reduction = std::function<Value(Value, const std::vector<int>&, const Call&)>;

// No `dim`, or an empty list, means every axis.
void define_reduction(Table& table, std::string_view overloads, std::string_view schema,
                      const Reduction& reduction) {
  table.define(overloads, schema, [=](const Call& call) {
    const Value x = call.tensor("self");
    std::vector<int> axes = call.given("dim") ? call.axes("dim", x.rank()) : std::vector<int>();
    if (axes.empty()) axes = axis_range(0, x.rank());
    const Value result = reduction(x, axes, call);
    return call.flag("keepdim") ? result : squeeze(result, axes);
  });
}

Reduction accumulating(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call& call) {
    const DType dtype = call.dtype("dtype", is_floating(x.dtype()) ? x.dtype() : DType::Int64);
    x = cast(x, dtype);
    return cast(reduce(op, is_floating(dtype) ? widen(x) : x, axes), dtype);
  };
}

Reduction plain(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call&) { return reduce(op, x, axes); };
}

Reduction logical(ReduceOp op) {
  return [op](Value x, const std::vector<int>& axes, const Call&) {
    const Value result = reduce(op, cast(x, DType::Bool), axes);
    return x.dtype() == DType::UInt8 ? cast(result, DType::UInt8) : result;
  };
}

}  // namespace

Value mean(Value x, const std::vector<int>& axes) {
  Expr count = 1;
  for (const int axis : axes) count = count * x.shape(axis);
  return sum(x, axes) / iota(*x.graph, {}, count, x.dtype());
}

void define_reductions(Table& table) {
  constexpr std::string_view kWithDtype = "self dim=None keepdim=False dtype=None";
  constexpr std::string_view kPlain = "self dim=None keepdim=False";
  define_reduction(table, "sum sum.dim_IntList", kWithDtype, accumulating(ReduceOp::Sum));
  define_reduction(table, "prod prod.dim_int", kWithDtype, accumulating(ReduceOp::Product));
  define_reduction(table, "mean mean.dim", kWithDtype,
                   [](Value x, const std::vector<int>& axes, const Call& call) {
                     const DType dtype = call.dtype("dtype", x.dtype());
                     return cast(mean(widen(cast(x, dtype)), axes), dtype);
                   });
  define_reduction(table, "amax max", kPlain, plain(ReduceOp::Max));
  define_reduction(table, "amin min", kPlain, plain(ReduceOp::Min));
  define_reduction(table, "any any.dim", kPlain, logical(ReduceOp::Max));
  define_reduction(table, "all all.dim", kPlain, logical(ReduceOp::Min));

  for (const auto& [name, op] :
       {std::pair{"cumsum", ReduceOp::Sum}, {"cumprod", ReduceOp::Product}}) {
    table.define(name, "self dim dtype=None", [op = op](const Call& call) {
      const DType own = call.tensor("self").dtype();
      const DType dtype = call.dtype("dtype", is_floating(own) ? own : DType::Int64);
      const Value x = call.operand("self", dtype);
      return cast(scan(op, is_floating(dtype) ? widen(x) : x, call.axis("dim", x.rank())), dtype);
    });
  }
  table.define("argsort", "self dim=-1 descending=False", [](const Call& call) {
    const Value x = call.tensor("self");
    return argsort(x, call.axis("dim", x.rank()), call.flag("descending"));
  });
}

}  // namespace pumice::ops
