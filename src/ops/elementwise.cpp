// Arithmetic, comparison and logic, with PyTorch's broadcasting and type promotion.
#include <cmath>

#include "ops/aliases.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using Unary = std::function<Value(Value)>;
using Binary = std::function<Value(Value, Value)>;
using Promotion = DType (*)(DType);

DType promoted(DType dtype) { return dtype; }
DType boolean(DType /*dtype*/) { return DType::Bool; }

Unary unary(MapOp op) {
  return [op](Value x) { return map(op, x); };
}

Binary binary(MapOp op) {
  return [op](Value a, Value b) { return map(op, a, b); };
}

void define_unary(Table& table, std::string_view overloads, const Unary& function,
                  Promotion promotion = floating) {
  table.define(overloads, "self", [=](const Call& call) {
    return function(call.operand("self", promotion(call.result_type({"self"}))));
  });
}

void define_binary(Table& table, std::string_view overloads, const Binary& function,
                   Promotion promotion = promoted) {
  table.define(overloads, "self other", [=](const Call& call) {
    const DType dtype = promotion(call.result_type({"self", "other"}));
    return function(call.operand("self", dtype), call.operand("other", dtype));
  });
}

// Where C's remainder has the wrong sign, division that rounds down differs from C's.
Value rounds_up(Value a, Value b) {
  const Value rest = map(MapOp::Rem, a, b);
  return ~equals(rest, 0) & map(MapOp::Xor, rest < 0, b < 0);
}

// 16-bit floats are computed in float32, and rounded once.
Value widen_half(Value x) { return is_half(x.dtype()) ? widen(x) : x; }

Value remainder(Value a, Value b) {
  const DType dtype = a.dtype();
  a = widen_half(a);
  b = widen_half(b);
  const Value rest = map(MapOp::Rem, a, b);
  return cast(where(rounds_up(a, b), rest + b, rest), dtype);
}

// The quotient of two 16-bit tensors is rounded to their dtype first.
Value truncating_divide(Value a, Value b) {
  const Value quotient = cast(widen_half(a) / widen_half(b), a.dtype());
  return is_floating(a.dtype()) ? map(MapOp::Trunc, quotient) : quotient;
}

// An integer has no quotient or remainder by zero.
Binary refusing_zero(const Binary& divide) {
  return [divide](Value a, Value b) {
    const Value result = divide(a, b);
    if (is_floating(b.dtype())) return result;
    // A call that may have nothing to divide looks at each use of the divisor.
    const bool may_be_unused = result.type().size().min() < 1;
    assert_all(may_be_unused ? broadcast_to(b, result.shape()) : b,
               "it divides an integer by zero");
    return result;
  };
}

// PyTorch rounds a number to a 16-bit tensor's dtype, unless it multiplies or divides the tensor.
// The same goes for a wider tensor of rank 0.
Value scaled(const Call& call, const Binary& function, DType dtype) {
  const Value self = call.operand("self", dtype);
  const auto* tensor = call["other"].as<Value>();
  if (!is_half(dtype) || (tensor && (tensor->rank() > 0 || tensor->dtype() == dtype)))
    return function(self, call.operand("other", dtype));
  return cast(function(widen(self), call.operand("other", DType::Float32)), dtype);
}

// Passes look for a product or a quotient with a literal, which needs no cast to stay unrounded.
Value scaled(const Call& call, MapOp op, DType dtype) {
  if (!is_half(dtype) || !(call["other"].as<double>() || call["other"].as<int64_t>()))
    return scaled(call, binary(op), dtype);
  return map(op, call.operand("self", dtype), call.real("other"));
}

Value divide(const Call& call) {
  const DType dtype = call.result_type({"self", "other"});
  if (!call.given("rounding_mode")) return scaled(call, MapOp::Div, floating(dtype));
  const bool floors = call.text("rounding_mode") == "floor";
  return scaled(call, refusing_zero(floors ? floor_divide : truncating_divide), dtype);
}

// atan2 is the one primitive that tells -0 from 0.
Value sign_bit(Value x) {
  return is_floating(x.dtype()) ? (x < 0) | (equals(x, 0) & (map(MapOp::Atan2, widen(x), -1) < 0))
                                : x < 0;
}

Value sign(Value x) {
  return x.dtype() == DType::Bool ? x : cast(x > 0, x.dtype()) - cast(x < 0, x.dtype());
}

Value round_to_decimals(const Call& call) {
  const Value x = call.tensor("self");
  const double decimals = call.real("decimals");
  const double scale = std::pow(10, std::abs(decimals));
  const Value wide = widen(x);
  return cast(decimals < 0 ? map(MapOp::Round, wide / scale) * scale
                           : map(MapOp::Round, wide * scale) / scale,
              x.dtype());
}

double largest_finite(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Float16 ? 0x1.ffcp15 : 0x1.fep127;
  return dtype == DType::Float32 ? std::numeric_limits<float>::max()
                                 : std::numeric_limits<double>::max();
}

Value nan_to_num(const Call& call) {
  const Value x = call.tensor("self");
  if (!is_floating(x.dtype())) return x;
  const auto number = [&](std::string_view name, double if_none) {
    return call.given(name) ? call.real(name) : if_none;
  };
  const double largest = largest_finite(x.dtype());
  const Value bounded = where(equals(x, kInfinity), number("posinf", largest),
                              where(equals(x, -kInfinity), number("neginf", -largest), x));
  return where(is_nan(x), number("nan", 0), bounded);
}

Value is_close(const Call& call) {
  const Value a = widen(call.tensor("self"));
  const Value b = call.operand("other", a.dtype());
  // PyTorch takes each step in the tensors' own dtype.
  const DType dtype = floating(call.tensor("self").dtype());
  const auto step = [&](Value x) { return widen(cast(x, dtype)); };
  const Value gap = step(abs(a - b));
  const Value allowed = step(step(call.operand("atol", dtype)) + step(abs(call.real("rtol") * b)));
  const Value near = (gap < kInfinity) & (gap <= allowed);
  const Value close = equals(a, b) | near;
  return call.flag("equal_nan") ? close | (is_nan(a) & is_nan(b)) : close;
}

// Exact at both ends.
Value lerp(const Call& call) {
  const DType dtype = call.result_type({"self", "end"});
  const Value start = widen(call.operand("self", dtype));
  const Value end = call.operand("end", start.dtype());
  const Value weight = call.operand("weight", start.dtype());
  return cast(
      where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)),
      dtype);
}

void define_functions(Table& table) {
  for (const MapOp op : {MapOp::Exp, MapOp::Expm1, MapOp::Log, MapOp::Log1p, MapOp::Sqrt,
                         MapOp::Rsqrt, MapOp::Sin, MapOp::Cos, MapOp::Tanh, MapOp::Erf}) {
    define_unary(table, name_of(op), unary(op));
  }
  define_unary(table, "reciprocal", [](Value x) { return 1 / x; });
  define_unary(table, "neg negative", unary(MapOp::Neg), promoted);
  define_unary(table, "abs absolute", unary(MapOp::Abs), promoted);
  define_unary(
      table, "square", [](Value x) { return x * x; },
      [](DType dtype) { return dtype == DType::Bool ? DType::Int64 : dtype; });
  const auto rounding = [&](std::string_view overloads, const Unary& function) {
    define_unary(
        table, overloads, [=](Value x) { return is_floating(x.dtype()) ? function(x) : x; },
        promoted);
  };
  rounding("floor", unary(MapOp::Floor));
  rounding("ceil", [](Value x) { return ceil(x); });
  rounding("round", unary(MapOp::Round));
  rounding("trunc fix", unary(MapOp::Trunc));
  table.define("round.decimals", "self decimals", round_to_decimals);
  define_unary(table, "frac", [](Value x) { return x - map(MapOp::Trunc, x); });
  define_unary(table, "sign sgn", sign, promoted);
  table.define("nan_to_num", "self nan=None posinf=None neginf=None", nan_to_num);
}

void define_arithmetic(Table& table) {
  const auto with_alpha = [&](std::string_view overloads, MapOp op, const char* first,
                              const char* second) {
    table.define(overloads, "self other alpha=1", [=](const Call& call) {
      const DType dtype = call.result_type({"self", "other"});
      Value term = call.operand(second, dtype);
      if (call["alpha"].as<Scalar>() || call.real("alpha") != 1) {
        term = term * call.operand("alpha", dtype);
      }
      return map(op, call.operand(first, dtype), term);
    });
  };
  with_alpha("add.Tensor add.Scalar", MapOp::Add, "self", "other");
  with_alpha("sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar", MapOp::Sub, "self", "other");
  with_alpha("rsub.Tensor rsub.Scalar", MapOp::Sub, "other", "self");
  table.define("mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar", "self other",
               [](const Call& call) {
                 return scaled(call, MapOp::Mul, call.result_type({"self", "other"}));
               });
  table.define(
      "div.Tensor div.Scalar divide.Tensor divide.Scalar true_divide.Tensor true_divide.Scalar",
      "self other", divide);
  table.define("div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode",
               "self other rounding_mode", divide);
  table.define("floor_divide floor_divide.Scalar", "self other rounding_mode='floor'", divide);
  define_binary(table, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
                refusing_zero(remainder));
  define_binary(table, "fmod.Tensor fmod.Scalar", refusing_zero(binary(MapOp::Rem)));
  define_binary(table, "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar pow.Tensor",
                [](Value x, Value exponent) { return power(x, exponent); });
  define_binary(table, "float_power.Tensor_Tensor float_power.Tensor_Scalar float_power.Scalar",
                binary(MapOp::Pow), [](DType) { return DType::Float64; });
  define_binary(table, "copysign.Tensor copysign.Scalar", copy_sign, floating);
  define_binary(table, "heaviside", [](Value x, Value at_zero) {
    return where(equals(x, 0), at_zero, cast(x > 0, x.dtype()));
  });
  define_binary(table, "fmin", [](Value a, Value b) { return where(is_nan(a) | (b < a), b, a); });
  define_binary(table, "fmax", [](Value a, Value b) { return where(is_nan(a) | (b > a), b, a); });
  table.define("lerp.Scalar lerp.Tensor", "self end weight", lerp);
  for (const MapOp op : {MapOp::Mul, MapOp::Div}) {
    table.define(
        fmt::format("addc{}", name_of(op)), "self tensor1 tensor2 value=1", [=](const Call& call) {
          const DType dtype = call.result_type({"self", "tensor1", "tensor2"});
          const DType wide = is_half(dtype) ? DType::Float32 : dtype;
          const Value scaled = call.operand("value", wide) * call.operand("tensor1", wide);
          return cast(call.operand("self", wide) + map(op, scaled, call.operand("tensor2", wide)),
                      dtype);
        });
  }
  define_binary(table, "atan2 arctan2", binary(MapOp::Atan2), floating);
  define_binary(table, "minimum min.other", binary(MapOp::Min));
  define_binary(table, "maximum max.other", binary(MapOp::Max));

  const auto clamp = [](const Call& call) {
    const DType dtype = call.result_type({"self", "min", "max"});
    Value x = call.operand("self", dtype);
    if (call.given("min")) x = maximum(x, call.operand("min", dtype));
    if (call.given("max")) x = minimum(x, call.operand("max", dtype));
    return x;
  };
  table.define("clamp clamp.Tensor clip clip.Tensor", "self min=None max=None", clamp);
  table.define("clamp_min clamp_min.Tensor", "self min", clamp);
  table.define("clamp_max clamp_max.Tensor", "self max", clamp);
}

void define_logic(Table& table) {
  const auto both_overloads = [&](std::string_view name, const Binary& function) {
    define_binary(table, fmt::format("{0}.Tensor {0}.Scalar", name), function);
  };
  both_overloads("eq", binary(MapOp::Equal));
  const auto both_names = [&](std::string_view name, std::string_view alias,
                              const Binary& function) {
    both_overloads(name, function);
    both_overloads(alias, function);
  };
  both_names("ne", "not_equal", [](Value a, Value b) { return ~equals(a, b); });
  both_names("lt", "less", binary(MapOp::Less));
  both_names("le", "less_equal", binary(MapOp::LessEqual));
  both_names("gt", "greater", [](Value a, Value b) { return a > b; });
  both_names("ge", "greater_equal", [](Value a, Value b) { return a >= b; });
  for (const MapOp op : {MapOp::And, MapOp::Or, MapOp::Xor}) {
    both_overloads(fmt::format("bitwise_{}", name_of(op)), binary(op));
    define_binary(table, fmt::format("bitwise_{}.Scalar_Tensor", name_of(op)), binary(op));
    both_overloads(fmt::format("__{}__", name_of(op)), binary(op));
    define_binary(table, fmt::format("logical_{}", name_of(op)), binary(op), boolean);
  }
  both_overloads("__lshift__", binary(MapOp::ShiftLeft));
  both_overloads("__rshift__", binary(MapOp::ShiftRight));
  for (const auto& [side, op] :
       {std::pair{"left", MapOp::ShiftLeft}, {"right", MapOp::ShiftRight}}) {
    for (const char* overload : {"Tensor", "Tensor_Scalar", "Scalar_Tensor"}) {
      define_binary(table, fmt::format("bitwise_{}_shift.{}", side, overload), binary(op));
    }
  }
  define_unary(table, "bitwise_not", unary(MapOp::Not), promoted);
  define_unary(table, "logical_not", unary(MapOp::Not), boolean);
  define_unary(table, "isnan", is_nan, promoted);
  define_unary(table, "isinf", is_infinite);
  define_unary(table, "isposinf", [](Value x) { return equals(x, kInfinity); });
  define_unary(table, "isneginf", [](Value x) { return equals(x, -kInfinity); });
  define_unary(table, "isfinite", [](Value x) { return ~(is_nan(x) | is_infinite(x)); });
  define_unary(table, "isreal", [](Value x) { return full_like(x, 1.0); }, boolean);
  define_unary(table, "signbit", sign_bit, promoted);
  table.define("isclose", "self other rtol=1e-5 atol=1e-8 equal_nan=False", is_close);

  table.define(
      "where.self where.ScalarOther where.ScalarSelf where.Scalar", "condition self other",
      [](const Call& call) {
        const DType dtype = call.result_type({"self", "other"});
        return as_overwrite(where(call.operand("condition", DType::Bool),
                                  call.operand("self", dtype), call.operand("other", dtype)));
      });
  table.define("masked_fill.Scalar masked_fill.Tensor", "self mask value", [](const Call& call) {
    const Value x = call.tensor("self");
    return where(call.operand("mask", DType::Bool), call.operand("value", x.dtype()), x);
  });
}

}  // namespace

// A driver's pow is inexact, so common exponents are multiplications and roots.
Value power(Value x, Value exponent) {
  const auto* literal = exponent.node().as<prim::Literal>();
  if (!literal || exponent.rank() > 0) return map(MapOp::Pow, x, exponent);
  const double n = as_double(literal->value);
  if (n == 0) return full_like(x, 1.0);
  if (n == 1) return x;
  if (n == 2) return x * x;
  if (n == 3) return x * x * x;
  if (is_floating(x.dtype()) && n == 0.5) return sqrt(x);
  if (is_floating(x.dtype()) && n == -0.5) return rsqrt(x);
  if (is_floating(x.dtype()) && (n == -1 || n == -2)) return 1 / (n == -1 ? x : x * x);
  return map(MapOp::Pow, x, exponent);
}

Value floor_divide(Value a, Value b) {
  if (is_half(a.dtype())) return cast(floor_divide(widen(a), widen(b)), a.dtype());
  const Value correction = cast(rounds_up(a, b), a.dtype());
  if (!is_floating(a.dtype())) return a / b - correction;
  const Value whole = map(MapOp::Round, (a - map(MapOp::Rem, a, b)) / b);
  return where(equals(b, 0), a / b, whole - correction);
}

Value copy_sign(Value x, Value sign) { return where(sign_bit(sign), -abs(x), abs(x)); }

void define_elementwise(Table& table) {
  define_functions(table);
  define_arithmetic(table);
  define_logic(table);
}

}  // namespace pumice::ops
