// The elementary functions of complex numbers.
#include <numbers>

#include "ops/complex.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Parts operator+(const Parts& a, const Parts& b) {
  return {a.real + b.real, a.imaginary + b.imaginary};
}

Parts constant_like(const Parts& z, double number) {
  return {full_like(z.real, number), full_like(z.real, {})};
}
Parts complex_exp(const Parts& z) { return polar(exp(z.real), z.imaginary); }
Parts complex_log(const Parts& z) { return {log(magnitude(z)), atan2(z.imaginary, z.real)}; }

Parts complex_sqrt(const Parts& z) {
  const Value large = sqrt(0.5 * abs(z.real) + 0.5 * magnitude(z));
  const Value small = where(equals(large, 0), 0, abs(z.imaginary) / (2 * large));
  return {where(z.real >= 0, large, small),
          copy_sign(where(z.real >= 0, small, large), z.imaginary)};
}

Parts complex_tanh(const Parts& z) {
  const Value x = clamp(2 * z.real, -80, 80);
  const Value divisor = cosh(x) + cos(2 * z.imaginary);
  return {sinh(x) / divisor, sin(2 * z.imaginary) / divisor};
}

// Kahan's forms, in which nothing cancels.
Parts complex_asin(const Parts& z) {
  const Parts a = complex_sqrt({1 - z.real, -z.imaginary});
  const Parts b = complex_sqrt({1 + z.real, z.imaginary});
  return {atan2(z.real, (a * b).real), asinh(a.real * b.imaginary - a.imaginary * b.real)};
}
Parts complex_acos(const Parts& z) {
  const Parts a = complex_sqrt({1 - z.real, -z.imaginary});
  const Parts b = complex_sqrt({1 + z.real, z.imaginary});
  return {2 * atan2(a.real, b.real), asinh(b.real * a.imaginary - b.imaginary * a.real)};
}
Parts complex_atanh(const Parts& z) {
  const Value square = z.imaginary * z.imaginary;
  return {0.25 * log1p(4 * z.real / ((1 - z.real) * (1 - z.real) + square)),
          0.5 * atan2(2 * z.imaginary, (1 - z.real) * (1 + z.real) - square)};
}

// The circular twin of an odd hyperbolic function, or the reverse: the parts change places.
auto twin_of(Parts (*function)(const Parts&)) {
  return [=](const Parts& z) {
    const Parts value = function({z.imaginary, z.real});
    return Parts{value.imaginary, value.real};
  };
}

Parts complex_power(const Call& call) {
  const DType dtype = part_dtype(call);
  const Parts z = parts_of(call, "self", dtype);
  if (call["other"].as<double>() || call["other"].as<int64_t>()) {
    const double n = call.real("other");
    if (n == 2 || n == 3) return n == 2 ? z * z : z * z * z;
    if (n == 0.5) return complex_sqrt(z);
  }
  const Parts exponent = parts_of(call, "other", dtype);
  const Parts value = complex_exp(exponent * complex_log(z));
  const Value is_one = equals(exponent.real, 0) & equals(exponent.imaginary, 0);
  const Value vanishes = equals(z.real, 0) & equals(z.imaginary, 0) & (exponent.real > 0);
  return {where(is_one, 1, where(vanishes, 0, value.real)),
          where(is_one | vanishes, 0, value.imaginary)};
}

}  // namespace

// Smith's method, which squares nothing large.
Parts operator/(const Parts& a, const Parts& b) {
  const Value is_flat = abs(b.real) >= abs(b.imaginary);
  const Value large = where(is_flat, b.real, b.imaginary);
  const Value small = where(is_flat, b.imaginary, b.real);
  const Value ratio = where(equals(large, 0), 0, small / large);
  const Value scale = large + small * ratio;
  return {where(is_flat, a.real + a.imaginary * ratio, a.real * ratio + a.imaginary) / scale,
          where(is_flat, a.imaginary - a.real * ratio, a.imaginary * ratio - a.real) / scale};
}

Value magnitude(const Parts& z) { return hypot(z.real, z.imaginary); }
Parts polar(Value length, Value angle) { return {length * cos(angle), length * sin(angle)}; }

void define_complex_functions(Table& table) {
  using Z = const Parts&;
  const auto define = [&](std::string_view overloads, auto function) {
    table.extend_to_complex(overloads, [=](const Call& call, const Definition&) {
      const auto result = function(parts_of(call, "self", part_dtype(call)));
      if constexpr (std::is_same_v<decltype(result), const Parts>) {
        return pairs_of(result);
      } else {
        return result;
      }
    });
  };
  define("abs absolute", magnitude);
  define("angle", [](Z z) { return atan2(z.imaginary, z.real); });
  define("isreal", [](Z z) { return equals(z.imaginary, 0); });
  define("conj_physical _conj_physical", [](Z z) { return Parts{z.real, -z.imaginary}; });
  define("square", [](Z z) { return z * z; });
  define("reciprocal", [](Z z) { return constant_like(z, 1) / z; });
  define("sgn", [](Z z) {
    const Value length = where(equals(magnitude(z), 0), 1, magnitude(z));
    return Parts{z.real / length, z.imaginary / length};
  });
  define("exp", complex_exp);
  define("expm1", [](Z z) {
    return Parts{expm1(z.real) * cos(z.imaginary) - 2 * power(sin(0.5 * z.imaginary), 2),
                 exp(z.real) * sin(z.imaginary)};
  });
  define("log", complex_log);
  const auto scaled = [](Z z, double factor) {
    return Parts{z.real * factor, z.imaginary * factor};
  };
  define("exp2", [=](Z z) { return complex_exp(scaled(z, std::numbers::ln2)); });
  define("log2", [=](Z z) { return scaled(complex_log(z), std::numbers::log2e); });
  define("log10", [=](Z z) { return scaled(complex_log(z), std::numbers::log10e); });
  define("log1p", [](Z z) {
    const Parts far = complex_log({1 + z.real, z.imaginary});
    const Value near = 0.5 * log1p(z.real * (2 + z.real) + z.imaginary * z.imaginary);
    return Parts{where(magnitude(z) < 0.5, near, far.real), far.imaginary};
  });
  define("tan", twin_of(complex_tanh));
  define("asin", complex_asin);
  define("asinh", twin_of(complex_asin));
  define("atan", twin_of(complex_atanh));
  define("atanh", complex_atanh);
  define("acos", complex_acos);
  define("acosh", [](Z z) {
    const Parts angle = complex_acos(z);
    return Parts{abs(angle.imaginary), copy_sign(angle.real, z.imaginary)};
  });
  define("sqrt", complex_sqrt);
  define("rsqrt", [](Z z) { return constant_like(z, 1) / complex_sqrt(z); });
  define("sin", [](Z z) {
    return Parts{sin(z.real) * cosh(z.imaginary), cos(z.real) * sinh(z.imaginary)};
  });
  define("cos", [](Z z) {
    return Parts{cos(z.real) * cosh(z.imaginary), -sin(z.real) * sinh(z.imaginary)};
  });
  define("sinh", [](Z z) {
    return Parts{sinh(z.real) * cos(z.imaginary), cosh(z.real) * sin(z.imaginary)};
  });
  define("cosh", [](Z z) {
    return Parts{cosh(z.real) * cos(z.imaginary), sinh(z.real) * sin(z.imaginary)};
  });
  define("tanh", complex_tanh);
  define("sigmoid", [](Z z) {
    return constant_like(z, 1) / (constant_like(z, 1) + complex_exp({-z.real, -z.imaginary}));
  });
  table.extend_to_complex(
      "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar",
      [](const Call& call, const Definition&) { return pairs_of(complex_power(call)); });
}

}  // namespace pumice::ops
