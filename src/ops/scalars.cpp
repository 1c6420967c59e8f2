// Python arithmetic on sizes, and the assertions that export leaves in a graph.
#include <cmath>

#include "ops/table.h"

namespace pumice::ops {
namespace {

Scalar scalar_of(const Call& call, std::string_view name) {
  constexpr int64_t kFinestStep = 1 << 16;
  const Bound& argument = call[name];
  if (const auto* scalar = argument.as<Scalar>()) return *scalar;
  const auto* real = argument.as<double>();
  if (!real) return {argument.as<bool>() ? DType::Bool : DType::Int64, call.size(name)};
  for (int64_t scale = 1; scale <= kFinestStep && std::abs(*real) < 0x1p31; scale *= 2) {
    if (*real * scale == std::floor(*real * scale)) {
      return {DType::Float32, static_cast<int64_t>(*real * scale), scale};
    }
  }
  return {.dtype = DType::Float32, .tensor = full(call.graph, {}, *real, DType::Float32)};
}

Scalar from_tensor(Value tensor) { return {.dtype = tensor.dtype(), .tensor = tensor}; }

// `exact` gets both numerators over a common denominator, and that denominator. Where it has no
// answer, or an operand comes from data, the ATen op `on_tensors` computes the result.
using Exact = std::function<std::optional<Scalar>(const Expr&, const Expr&, const Expr&)>;

void define_binary(Table& table, std::string_view names, const std::string& on_tensors,
                   const Exact& exact) {
  table.define(names, "a b", [=](const Call& call) -> Results {
    const Scalar a = scalar_of(call, "a");
    const Scalar b = scalar_of(call, "b");
    const DType dtype = promote(a.dtype, b.dtype);
    if (!a.tensor && !b.tensor) {
      std::optional<Scalar> result = exact(a.numerator * b.denominator, b.numerator * a.denominator,
                                           a.denominator * b.denominator);
      if (result && result->dtype != DType::Bool) result->dtype = promote(result->dtype, dtype);
      if (result) return *result;
    }
    const Definition& definition = *Table::instance().find("aten." + on_tensors);
    Call::Arguments arguments;
    for (const Parameter& parameter : definition.parameters) {
      const Bound operand{value_of(call.graph, {arguments.empty() ? a : b}, dtype)};
      arguments.emplace_back(parameter.name, parameter.fallback.value_or(operand));
    }
    return from_tensor(definition.lower({call.graph, arguments}).tensors.at(0));
  });
}

void define_arithmetic(Table& table) {
  using X = const Expr&;
  const auto number = [](X top, X bottom) { return Scalar{DType::Int64, top, bottom}; };
  const auto truth = [](X condition) { return Scalar{DType::Bool, condition}; };
  const auto define = [&](std::string_view name, const std::string& aten, const Exact& exact) {
    define_binary(table, fmt::format(":_operator.{}", name), aten, exact);
  };
  define("add", "add.Tensor", [=](X a, X b, X d) { return number(a + b, d); });
  define("sub", "sub.Tensor", [=](X a, X b, X d) { return number(a - b, d); });
  define("mul", "mul.Tensor", [=](X a, X b, X d) { return number(a * b, d * d); });
  define("floordiv", "floor_divide.default", [=](X a, X b, X) { return number(a / b, 1); });
  define("mod", "remainder.Tensor", [=](X a, X b, X d) { return number(a % b, d); });
  define("truediv", "div.Tensor", [](X a, X b, X) {
    return b.min() > 0 ? std::optional(Scalar{DType::Float32, a, b}) : std::nullopt;
  });
  define("pow", "pow.Tensor_Tensor", [=](X a, X b, X d) -> std::optional<Scalar> {
    constexpr int64_t kLargestPower = 8;
    if (d != 1 || !b.is_constant() || b.min() < 0 || b.max() > kLargestPower) return std::nullopt;
    return number(product(Shape(b.offset(), a)), 1);
  });
  define("lt", "lt.Tensor", [=](X a, X b, X) { return truth(less(a, b)); });
  define("gt", "gt.Tensor", [=](X a, X b, X) { return truth(less(b, a)); });
  define("le", "le.Tensor", [=](X a, X b, X) { return truth(less(a, b + 1)); });
  define("ge", "ge.Tensor", [=](X a, X b, X) { return truth(less(b, a + 1)); });
  define("eq", "eq.Tensor", [=](X a, X b, X) { return truth(equal(a, b)); });
  define("ne", "ne.Tensor", [=](X a, X b, X) { return truth(1 - equal(a, b)); });
  const auto if_conditions = [=](X a, X b, X result) {
    const bool both = std::min(a.min(), b.min()) >= -1 && std::max(a.max(), b.max()) <= 1;
    return both ? std::optional(truth(result)) : std::nullopt;
  };
  define("and_", "bitwise_and.Tensor", [=](X a, X b, X) { return if_conditions(a, b, a * b); });
  define("or_", "bitwise_or.Tensor", [=](X a, X b, X) { return if_conditions(a, b, max(a, b)); });
  define_binary(table, ":torch.sym_min", "minimum.default",
                [=](X a, X b, X d) { return number(min(a, b), d); });
  define_binary(table, ":torch.sym_max", "maximum.default",
                [=](X a, X b, X d) { return number(max(a, b), d); });
}

void define_conversions(Table& table) {
  const auto as_tensor = [](const Call& call, const Scalar& a, DType dtype) {
    return value_of(call.graph, {a}, dtype);
  };
  table.define(":_operator.pos", "a", [](const Call& call) { return scalar_of(call, "a"); });
  table.define(":_operator.neg", "a", [](const Call& call) {
    const Scalar a = scalar_of(call, "a");
    return a.tensor ? from_tensor(-*a.tensor) : Scalar{a.dtype, -a.numerator, a.denominator};
  });
  table.define(":torch.sym_not", "a", [](const Call& call) {
    const Scalar a = scalar_of(call, "a");
    return a.tensor ? from_tensor(equals(*a.tensor, 0))
                    : Scalar{DType::Bool, equal(a.numerator, 0)};
  });
  table.define(":torch.sym_float", "a", [=](const Call& call) {
    const Scalar a = scalar_of(call, "a");
    if (a.tensor) return from_tensor(as_tensor(call, a, DType::Float32));
    return Scalar{DType::Float32, a.numerator, a.denominator};
  });
  table.define(":torch.sym_int :math.trunc", "a", [=](const Call& call) {
    const Scalar a = scalar_of(call, "a");
    if (a.tensor) return from_tensor(as_tensor(call, a, DType::Int64));
    return Scalar{DType::Int64,
                  max(a.numerator, 0) / a.denominator - max(-a.numerator, 0) / a.denominator};
  });
  table.define(":torch.sym_sqrt :torch._sym_sqrt", "a", [=](const Call& call) {
    return from_tensor(sqrt(as_tensor(call, scalar_of(call, "a"), DType::Float32)));
  });
  table.define("item _local_scalar_dense", "self", [](const Call& call) {
    const Value x = reshape(call.tensor("self"), {});
    if (x.dtype() == DType::Bool) return from_tensor(x);
    if (is_floating(x.dtype())) return from_tensor(cast(x, DType::Float32));
    return Scalar{DType::Int64, measure_integer(x)};
  });
}

}  // namespace

void define_scalars(Table& table) {
  define_arithmetic(table);
  define_conversions(table);
  table.define("sym_size.int", "self dim", [](const Call& call) {
    const Value x = call.tensor("self");
    return Scalar{DType::Int64, x.shape(call.axis("dim", x.rank()))};
  });
  table.define("sym_numel", "self", [](const Call& call) {
    return Scalar{DType::Int64, call.tensor("self").type().size()};
  });

  table.define("_assert_scalar", "self assert_msg", [](const Call& call) {
    const Scalar condition = scalar_of(call, "self");
    if (!condition.tensor) call.graph.require(condition.numerator, call.text("assert_msg"));
    return Results();
  });
  const auto nothing = [](const Call&) { return Results(); };
  table.define("_assert_tensor_metadata",
               "a size=None stride=None dtype=None device=None layout=None", nothing);
  table.define("sym_constrain_range sym_constrain_range_for_size", "size min=None max=None",
               nothing);
  table.define("_assert_async _assert_async.msg", "self assert_msg=None", nothing);
}

}  // namespace pumice::ops
