// Python's arithmetic on sizes and on the results of `item()`.
#include <bit>
#include <cmath>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// Times any size, a multiple of this fits the 53 bits of a float64.
constexpr int64_t kFinestStep = 1 << 20;

// A float is held as a fraction only while Python's value is that fraction, or else is a rounding
// of it that lies on the same side of every multiple of a power of two. So `int(n / 3 + 1)` stays
// a fraction, but `int(n / 49 * 49)`, which can be n - 1, does not.
Scalar fraction(DType dtype, Expr top, Expr bottom) {
  while (bottom.is_constant() && bottom.offset() % 2 == 0) {
    const std::optional<Expr> half = exact_quotient(top, 2);
    if (!half) break;
    top = *half;
    bottom = bottom / 2;
  }
  return {dtype, top, bottom};
}

bool is_power_of_two(const Expr& x) {
  return x.is_constant() && std::has_single_bit(static_cast<uint64_t>(max(x, -x).offset()));
}

// Whether Python computed `a` with no rounding at all.
bool is_exact(const Scalar& a) {
  return !a.tensor && is_power_of_two(a.denominator) && a.denominator.offset() <= kFinestStep;
}

bool fits_float32(const Scalar& a) {
  constexpr int64_t kLargest = 1 << 24;
  if (a.tensor) return a.tensor->dtype() == DType::Float32;
  return is_exact(a) && a.numerator.min() >= -kLargest && a.numerator.max() <= kLargest;
}

Scalar from_tensor(Value tensor, std::optional<double> example = {}) {
  return {.dtype = is_floating(tensor.dtype()) ? DType::Float64 : tensor.dtype(),
          .tensor = tensor,
          .example = example};
}

std::optional<double> example_of(const Scalar& a) {
  if (a.tensor) return a.example;
  return static_cast<double>(a.numerator.hint()) / static_cast<double>(a.denominator.hint());
}

Scalar scalar_of(const Call& call, std::string_view name) {
  const Bound& argument = call[name];
  if (const auto* scalar = argument.as<Scalar>()) return *scalar;
  const auto* real = argument.as<double>();
  if (!real) return {argument.as<bool>() ? DType::Bool : DType::Int64, call.size(name)};
  const double steps = *real * kFinestStep;
  if (std::abs(*real) < 0x1p31 && steps == std::floor(steps))
    return fraction(DType::Float64, static_cast<int64_t>(steps), kFinestStep);
  return from_tensor(full(call.graph, {}, *real, DType::Float64), *real);
}

// The ATen op `overload` of `operands`, computed in `dtype`.
Value on_tensors(Graph& graph, std::string_view overload, const std::vector<Scalar>& operands,
                 DType dtype) {
  std::optional<OnHost> on_host;
  if (dtype == DType::Float64) on_host.emplace(graph);
  std::vector<Bound> arguments(operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    arguments[i].value = value_of(graph, {operands[i]}, dtype);
  return invoke(graph, overload, arguments).at(0);
}

// Two fractions, and their numerators over one denominator.
struct Fractions {
  const Scalar& a;
  const Scalar& b;
  DType dtype = promote(promote(a.dtype, b.dtype), DType::Int64);
  Expr left = a.numerator * b.denominator;
  Expr right = b.numerator * a.denominator;
  Expr bottom = a.denominator * b.denominator;

  // These have no answer if both may have been rounded.
  std::optional<Scalar> number(const Expr& top) const {
    return is_exact(a) || is_exact(b) ? std::optional(fraction(dtype, top, bottom)) : std::nullopt;
  }
  std::optional<Scalar> truth(const Expr& condition) const {
    return is_exact(a) || is_exact(b) ? std::optional(Scalar{DType::Bool, condition})
                                      : std::nullopt;
  }
};

struct ScalarOperator {
  enum class Kind : uint8_t { Plain, Comparison, Division };

  std::string_view name;
  std::string_view overload;  // computes it where `on_fractions` cannot
  double (*on_examples)(double, double);
  std::optional<Scalar> (*on_fractions)(const Fractions&);
  Kind kind = Kind::Plain;
};

Scalar apply(const ScalarOperator& op, const Call& call) {
  const Scalar a = scalar_of(call, "a");
  const Scalar b = scalar_of(call, "b");
  if (op.kind == ScalarOperator::Kind::Division &&
      !(call["b"].as<double>() && call.real("b") != 0)) {
    const Scalar divisor = b.tensor ? b : Scalar{.numerator = b.numerator};
    assert_all(value_of(call.graph, {divisor}, DType::Bool), "it divides a number by zero");
  }
  if (!a.tensor && !b.tensor) {
    if (const std::optional<Scalar> result = op.on_fractions({a, b})) return *result;
  }
  DType dtype = promote(a.dtype, b.dtype);
  if (is_floating(dtype) || op.overload == "div.Tensor") dtype = DType::Float64;
  // A test of a float32 tensor's item need not wait for the host.
  if (op.kind == ScalarOperator::Kind::Comparison && fits_float32(a) && fits_float32(b))
    dtype = DType::Float32;
  const std::optional<double> x = example_of(a);
  const std::optional<double> y = example_of(b);
  return from_tensor(on_tensors(call.graph, op.overload, {a, b}, dtype),
                     x && y ? std::optional(op.on_examples(*x, *y)) : std::nullopt);
}

std::optional<Scalar> multiply(const Fractions& f) {
  const auto only_shifts = [](const Scalar& x) {
    return is_exact(x) && is_power_of_two(x.numerator);
  };
  if (!(is_exact(f.a) && is_exact(f.b)) && !only_shifts(f.a) && !only_shifts(f.b))
    return std::nullopt;
  return f.number(f.a.numerator * f.b.numerator);
}

std::optional<Scalar> raise(const Fractions& f) {
  constexpr int64_t kLargestPower = 8;
  if (f.bottom != 1 || !f.right.is_constant() || f.right.min() < 0 || f.right.max() > kLargestPower)
    return std::nullopt;
  return f.number(product(Shape(f.right.offset(), f.left)));
}

std::optional<Scalar> of_conditions(const Fractions& f, const Expr& result) {
  return f.a.dtype == DType::Bool && f.b.dtype == DType::Bool ? f.truth(result) : std::nullopt;
}

void define_scalar_arithmetic(Table& table) {
  using F = const Fractions&;
  using X = double;
  using enum ScalarOperator::Kind;
  const auto floor_divide = [](X a, X b) {
    return std::round((a - std::fmod(a, b)) / b) - (std::fmod(a, b) * b < 0 ? 1 : 0);
  };
  const auto remainder = [](X a, X b) {
    return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
  };
  for (const ScalarOperator& op : std::initializer_list<ScalarOperator>{
           {"_operator.add", "add.Tensor", [](X a, X b) { return a + b; },
            [](F f) { return f.number(f.left + f.right); }},
           {"_operator.sub", "sub.Tensor", [](X a, X b) { return a - b; },
            [](F f) { return f.number(f.left - f.right); }},
           {"_operator.mul", "mul.Tensor", [](X a, X b) { return a * b; }, multiply},
           {"_operator.pow", "pow.Tensor_Tensor", [](X a, X b) { return std::pow(a, b); }, raise},
           {"_operator.truediv", "div.Tensor", [](X a, X b) { return a / b; },
            [](F f) {
              return is_exact(f.b) && f.right.min() > 0
                         ? std::optional(fraction(DType::Float64, f.left, f.right))
                         : std::nullopt;
            },
            Division},
           {"_operator.floordiv", "floor_divide", floor_divide,
            [](F f) {
              return is_exact(f.b) ? std::optional(Scalar{f.dtype, f.left / f.right})
                                   : std::nullopt;
            },
            Division},
           {"_operator.mod", "remainder.Tensor", remainder,
            [](F f) { return is_exact(f.b) ? f.number(f.left % f.right) : std::nullopt; },
            Division},
           {"torch.sym_min", "minimum", [](X a, X b) { return std::min(a, b); },
            [](F f) { return f.number(min(f.left, f.right)); }},
           {"torch.sym_max", "maximum", [](X a, X b) { return std::max(a, b); },
            [](F f) { return f.number(max(f.left, f.right)); }},
           {"_operator.lt", "lt.Tensor", [](X a, X b) -> X { return a < b; },
            [](F f) { return f.truth(less(f.left, f.right)); }, Comparison},
           {"_operator.gt", "gt.Tensor", [](X a, X b) -> X { return a > b; },
            [](F f) { return f.truth(less(f.right, f.left)); }, Comparison},
           {"_operator.le", "le.Tensor", [](X a, X b) -> X { return a <= b; },
            [](F f) { return f.truth(less(f.left, f.right + 1)); }, Comparison},
           {"_operator.ge", "ge.Tensor", [](X a, X b) -> X { return a >= b; },
            [](F f) { return f.truth(less(f.right, f.left + 1)); }, Comparison},
           {"_operator.eq", "eq.Tensor", [](X a, X b) -> X { return a == b; },
            [](F f) { return f.truth(equal(f.left, f.right)); }, Comparison},
           {"_operator.ne", "ne.Tensor", [](X a, X b) -> X { return a != b; },
            [](F f) { return f.truth(1 - equal(f.left, f.right)); }, Comparison},
           {"_operator.and_", "bitwise_and.Tensor",
            [](X a, X b) { return static_cast<X>(std::llround(a) & std::llround(b)); },
            [](F f) { return of_conditions(f, f.left * f.right); }},
           {"_operator.or_", "bitwise_or.Tensor",
            [](X a, X b) { return static_cast<X>(std::llround(a) | std::llround(b)); },
            [](F f) { return of_conditions(f, max(f.left, f.right)); }}}) {
    table.define(fmt::format(":{}", op.name), "a b",
                 [op](const Call& call) { return apply(op, call); });
  }
}

// `tensor` is `function` of `a`.
Scalar mapped(const Scalar& a, Value tensor, double (*function)(double)) {
  const std::optional<double> example = example_of(a);
  return from_tensor(tensor, example ? std::optional(function(*example)) : std::nullopt);
}

Scalar choose(const Call& call) {
  const Scalar condition = scalar_of(call, "condition");
  const Scalar a = scalar_of(call, "a");
  const Scalar b = scalar_of(call, "b");
  const DType dtype = promote(a.dtype, b.dtype);
  if (!condition.tensor && !a.tensor && !b.tensor) {
    const Expr& first = condition.numerator;
    const Fractions f{a, b};
    return fraction(dtype, f.right + first * (f.left - f.right), f.bottom);
  }
  const std::optional<double> first = example_of(condition);
  return from_tensor(on_tensors(call.graph, "where.self", {condition, a, b}, dtype),
                     first ? example_of(*first != 0 ? a : b) : std::nullopt);
}

void define_conversions(Table& table) {
  using C = const Call&;
  table.define(":_operator.pos", "a", [](C call) { return scalar_of(call, "a"); });
  table.define(":_operator.neg", "a", [](C call) {
    const Scalar a = scalar_of(call, "a");
    if (!a.tensor) return Scalar{a.dtype, -a.numerator, a.denominator};
    return mapped(a, on_tensors(call.graph, "neg", {a}, a.tensor->dtype()),
                  [](double x) { return -x; });
  });
  table.define(":torch.sym_not", "a", [](C call) {
    const Scalar a = scalar_of(call, "a");
    if (!a.tensor) return Scalar{DType::Bool, equal(a.numerator, 0)};
    return mapped(a, ~value_of(call.graph, {a}, DType::Bool),
                  [](double x) -> double { return x == 0; });
  });
  table.define(":torch.sym_ite", "condition a b", choose);
  table.define(":torch.sym_float", "a", [](C call) {
    Scalar a = scalar_of(call, "a");
    a.dtype = DType::Float64;
    return a;
  });
  table.define(":torch.sym_int :math.trunc", "a", [](C call) {
    const Scalar a = scalar_of(call, "a");
    if (a.tensor) {
      return mapped(a, value_of(call.graph, {a}, DType::Int64),
                    [](double x) { return std::trunc(x); });
    }
    return Scalar{DType::Int64,
                  max(a.numerator, 0) / a.denominator - max(-a.numerator, 0) / a.denominator};
  });
  table.define(":torch.sym_sqrt :torch._sym_sqrt", "a", [](C call) {
    const Scalar a = scalar_of(call, "a");
    return mapped(a, on_tensors(call.graph, "sqrt", {a}, DType::Float64),
                  [](double x) { return std::sqrt(x); });
  });
  table.define("item _local_scalar_dense", "self", [](C call) {
    const Value x = reshape(call.tensor("self"), {});
    if (x.dtype() == DType::Bool) return from_tensor(x);
    if (is_floating(x.dtype())) return from_tensor(widen(x));
    return Scalar{DType::Int64, measure_integer(x)};
  });
}

}  // namespace

void define_scalars(Table& table) {
  define_scalar_arithmetic(table);
  define_conversions(table);
  table.define("sym_size.int", "self dim", [](const Call& call) {
    const Value x = call.tensor("self");
    return Scalar{DType::Int64, x.shape(call.axis("dim", x.rank()))};
  });
  table.define("sym_numel", "self", [](const Call& call) {
    return Scalar{DType::Int64, call.tensor("self").type().size()};
  });
}

}  // namespace pumice::ops
