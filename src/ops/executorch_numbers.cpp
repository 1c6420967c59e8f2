// The roundings of Python numbers, which ExecuTorch keeps as kernels.
#include "ops/executorch.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// `of_fraction` gets a numerator and a positive denominator.
void define_rounding(Table& table, std::string_view name, const char* on_tensors,
                     Expr (*of_fraction)(const Expr&, const Expr&)) {
  table.define(name, "a", [=](const Call& call) {
    const auto* a = call["a"].as<Scalar>();
    if (!a) return Scalar{DType::Int64, call.size("a")};
    if (!a->tensor) return Scalar{DType::Int64, of_fraction(a->numerator, a->denominator)};
    const Value x = *a->tensor;
    const Value whole = is_floating(x.dtype()) ? invoke(call.graph, on_tensors, {{x}})[0] : x;
    return Scalar{DType::Int64, measure_integer(cast(whole, DType::Int64))};
  });
}

Expr round_half_to_even(const Expr& top, const Expr& bottom) {
  const Expr shifted = top * 2 + bottom;
  const Expr up = shifted / (bottom * 2);
  return up - equal(shifted % (bottom * 2), 0) * (up % 2);
}

}  // namespace

void define_executorch_numbers(Table& table) {
  define_rounding(table, ":builtins.round", "round", round_half_to_even);
  define_rounding(table, ":math.ceil", "ceil",
                  [](const Expr& top, const Expr& bottom) { return (top + bottom - 1) / bottom; });
}

}  // namespace pumice::ops
