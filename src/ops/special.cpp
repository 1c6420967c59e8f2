// Transcendental functions that are not primitives.
#include <cmath>
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

using std::numbers::ln2;
using std::numbers::pi;
using std::numbers::sqrt2;

// Above this, x * x + 1 is x * x in every precision.
constexpr double kHuge = 1e9;

// e^x / 2, which stays finite a little longer than e^x.
Value half_exp(Value x) {
  const Value root = exp(0.5 * x);
  return 0.5 * root * root;
}

Value acosh(Value x) {
  const Value above = x - 1;
  return where(x > kHuge, log(x) + ln2, log1p(above + sqrt(above) * sqrt(x + 1)));
}

// log(erfc(x)) + x * x for x >= 0: a Chebyshev fit, with a relative error of 1.2e-7.
Value log_scaled_erfc(Value x) {
  const Value t = 1 / (1 + 0.5 * x);
  return log(t) + polynomial(t, {0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
                                 -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223});
}

Value erfc(Value x) {
  const Value tail = exp(log_scaled_erfc(abs(x)) - x * x);
  return where(x < 0, 2 - tail, tail);
}

Value erfcx(Value x) {
  const Value tail = exp(log_scaled_erfc(abs(x)));
  return where(x < 0, 2 * exp(x * x) - tail, tail);
}

Value log_ndtr(Value x) {
  const Value t = x / sqrt2;
  return where(x < 0, log_scaled_erfc(-t) - t * t - ln2, log1p(-0.5 * erfc(t)));
}

// Giles, "Approximating the erfinv function" (2010).
Value erfinv(Value x) {
  const Value w = -log((1 - x) * (1 + x));
  const Value centre =
      polynomial(w - 2.5, {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06,
                           0.00021858087, -0.00125372503, -0.00417768164, 0.246640727, 1.50140941});
  const Value tail = polynomial(
      sqrt(w) - 3, {-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
                    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682});
  return x * where(equals(abs(x), 1), kInfinity, where(w < 5, centre, tail));
}

// The gamma functions use Stirling's series this many steps up, and reflect what is below 1/2.
constexpr int kGammaSteps = 4;

Value distance_to_whole(Value x) { return x - map(MapOp::Round, x); }

Value digamma(Value x) {
  const Value y = where(x < 0, 1 - x, x);
  const Value z = y + kGammaSteps;
  Value value =
      log(z) - 0.5 / z -
      polynomial(1 / (z * z), {1.0 / 132, -1.0 / 240, 1.0 / 252, -1.0 / 120, 1.0 / 12, 0});
  for (int step = 1; step < kGammaSteps; ++step) value = value - 1 / (y + step);
  value = value - 1 / y;
  const Value angle = pi * distance_to_whole(x);
  return where(x < 0, where(equals(angle, 0), kNotANumber, value - pi * cos(angle) / sin(angle)),
               value);
}

// Newton's method on the logarithm reaches far into the tails, where 2 p - 1 has no digits left.
Value ndtri(Value p) {
  const Value tail = minimum(p, 1 - p);
  Value x = -sqrt(-2 * log(tail));
  for (int step = 0; step < 4; ++step) {
    const Value log_cdf = log_scaled_erfc(x / -sqrt2) - 0.5 * x * x - ln2;
    x = x - (log_cdf - log(tail)) * exp(log_cdf + 0.5 * x * x) * std::sqrt(2 * pi);
  }
  const Value far = copy_sign(where(equals(tail, 0), kInfinity, x), p - 0.5);
  return where(tail > 0.01, sqrt2 * erfinv(2 * p - 1), far);
}

// The sum of (q + k)^-s, by its first terms and the Euler-Maclaurin formula for the rest.
Value zeta_of_positive(Value s, Value q) {
  constexpr int kTerms = 9;
  Value total = power(q, -s);
  for (int k = 1; k < kTerms; ++k) total = total + power(q + k, -s);
  const Value w = q + kTerms;
  const Value last = power(w, -s);
  Value term = s * last / w;
  total = total + last * w / (s - 1) + 0.5 * last;
  for (int k = 1; const double divisor : {12.0, -720.0, 30240.0, -1209600.0, 47900160.0}) {
    total = total + term / divisor;
    term = term * (s + k) * (s + (k + 1)) / (w * w);
    k += 2;
  }
  return total;
}

// Below 0 it is defined for whole exponents. The terms up to 0 are then a difference of two sums.
Value zeta(Value s, Value q) {
  const Value rest = q - floor(q);
  const Value sign = 1 - 2 * abs(map(MapOp::Rem, s, 2));
  const Value below = sign * (zeta_of_positive(s, 1 - rest) - zeta_of_positive(s, 1 - q));
  const Value value = zeta_of_positive(s, where(q > 0, q, rest)) +
                      where(q > 0, 0, where(equals(s, floor(s)), below, kNotANumber));
  const Value has_pole = equals(s, 1) | ((q <= 0) & equals(rest, 0));
  return where(s < 1, kNotANumber, where(has_pole, kInfinity, value));
}

Value polygamma(const Call& call) {
  const Value x = widen(call.tensor("self"));
  const auto n = static_cast<double>(call.integer("n"));
  if (n < 0) fail("its n must not be negative");
  const double scale = (std::fmod(n, 2) == 0 ? -1 : 1) * std::tgamma(n + 1);
  return cast(n == 0 ? digamma(x) : scale * zeta(full_like(x, n + 1), x),
              floating(call.tensor("self").dtype()));
}

// The lower regularised gamma function and the upper. Each is a series where it is the smaller one.
std::pair<Value, Value> incomplete_gammas(Value a, Value x) {
  constexpr int kTerms = 256;  // which are enough up to about 2000
  assert_all(~(a > 2000) | (abs(x / a - 1) > 0.1), "an order above 2000 is too near its argument");
  const Value lead = exp(a * log(x) - x - lgamma(a));
  const int last = lead.rank();
  const Value ratios =
      unsqueeze(broadcast_to(x, lead.shape()), last) /
      (unsqueeze(broadcast_to(a, lead.shape()), last) + 1 + count_up(*a.graph, kTerms, a.dtype()));
  const Value series = 1 + squeeze(sum(scan(ReduceOp::Product, ratios, last), {last}), {last});
  Value fraction = full_like(lead, {});
  for (int k = 32; k > 0; --k) fraction = k * (a - k) / (x - a + (2 * k + 1) + fraction);
  const Value is_low = x < a + 1;
  const Value small = where(is_infinite(a) | is_infinite(x) | equals(a, 0), 0,
                            where(is_low, lead * series / a, lead / (x - a + 1 + fraction)));
  const Value is_undefined =
      ~((a >= 0) & (x >= 0)) | (equals(a, x) & (equals(a, 0) | is_infinite(a)));
  const Value is_lower = is_low & ~equals(a, 0);
  return {where(is_undefined, kNotANumber, where(is_lower, small, 1 - small)),
          where(is_undefined, kNotANumber, where(is_lower, 1 - small, small))};
}

// Both compute in at least float32 and round once.
void define(Table& table, std::string_view overloads, Value (*function)(Value)) {
  table.define(overloads, "self", [=](const Call& call) {
    const Value x = call.tensor("self");
    return cast(function(widen(x)), floating(x.dtype()));
  });
}

void define(Table& table, std::string_view overloads, Value (*function)(Value, Value)) {
  table.define(overloads, "self other", [=](const Call& call) {
    const DType dtype = floating(call.result_type({"self", "other"}));
    return cast(function(widen(call.operand("self", dtype)), widen(call.operand("other", dtype))),
                dtype);
  });
}

}  // namespace

Value asinh(Value x) {
  const Value a = abs(x);
  return copy_sign(where(a > kHuge, log(a) + ln2, log1p(a + a * a / (1 + sqrt(a * a + 1)))), x);
}

Value polynomial(Value x, const std::vector<double>& coefficients) {
  Value total = full_like(x, coefficients[0]);
  for (const double next : std::span(coefficients).subspan(1)) total = total * x + next;
  return total;
}

Value sinh(Value x) {
  return where(abs(x) < 20, 0.5 * (expm1(x) - expm1(-x)), copy_sign(half_exp(abs(x)), x));
}

Value cosh(Value x) { return half_exp(x) + half_exp(-x); }

Value lgamma(Value x) {
  const Value y = where(x < 0.5, 1 - x, x);
  const Value z = y + kGammaSteps;
  Value steps = y / z;
  for (int step = 1; step < kGammaSteps; ++step) steps = steps * ((y + step) / z);
  const Value series = polynomial(1 / (z * z), {-1.0 / 1680, 1.0 / 1260, -1.0 / 360, 1.0 / 12}) / z;
  const Value value = (y - 0.5) * log(z) - z + 0.9189385332046727 + series - log(steps);
  const Value exact = where(equals(x, 1) | equals(x, 2), 0, value);
  const Value reflected = log(pi / abs(sin(pi * distance_to_whole(x)))) - value;
  return where(is_infinite(x), kInfinity, where(x < 0.5, reflected, exact));
}

Value hypot(Value a, Value b) {
  const Value large = maximum(abs(a), abs(b));
  const Value ratio = where(equals(large, 0), 0, minimum(abs(a), abs(b)) / large);
  return where(is_infinite(a) | is_infinite(b), kInfinity, large * sqrt(1 + ratio * ratio));
}

Value log_add_exp(Value a, Value b) {
  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(where(equals(a, b), 0, -abs(a - b))));
}

Value x_log_y(Value x, Value y) { return where(equals(x, 0) & ~is_nan(y), 0, x * log(y)); }

void define_special(Table& table) {
  using V = Value;
  define(table, "tan", [](V x) { return sin(x) / cos(x); });
  define(table, "asin arcsin", [](V x) { return atan2(x, sqrt((1 - x) * (1 + x))); });
  define(table, "acos arccos", [](V x) { return atan2(sqrt((1 - x) * (1 + x)), x); });
  define(table, "atan arctan", [](V x) { return atan2(x, 1); });
  define(table, "sinh", sinh);
  define(table, "cosh", cosh);
  define(table, "asinh arcsinh", asinh);
  define(table, "acosh arccosh", acosh);
  define(table, "atanh arctanh", [](V x) { return 0.5 * (log1p(x) - log1p(-x)); });
  define(table, "sinc special_sinc",
         [](V x) { return where(equals(x, 0), 1, sin(pi * x) / (pi * x)); });
  define(table, "deg2rad", [](V x) { return x * (pi / 180); });
  define(table, "rad2deg", [](V x) { return x * (180 / pi); });
  define(table, "angle", [](V x) { return where(is_nan(x), x, cast(x < 0, x.dtype()) * pi); });
  define(table, "hypot", hypot);

  // Powers of the base have whole logarithms, which a later floor or ceil relies on.
  static constexpr auto kLogarithm = [](V x, double base, double log_of_base) {
    const V value = log(x) / log_of_base;
    const V whole = map(MapOp::Round, value);
    return where(equals(map(MapOp::Pow, base, whole), x), whole, value);
  };
  define(table, "log2", [](V x) { return kLogarithm(x, 2, ln2); });
  define(table, "log10", [](V x) { return kLogarithm(x, 10, std::numbers::ln10); });
  define(table, "exp2 special_exp2", [](V x) { return map(MapOp::Pow, 2, x); });
  define(table, "ldexp.Tensor", [](V x, V n) { return x * map(MapOp::Pow, 2, n); });
  define(table, "logaddexp", log_add_exp);
  define(table, "logaddexp2", [](V a, V b) { return log_add_exp(a * ln2, b * ln2) / ln2; });
  define(table,
         "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other special_xlogy "
         "special_xlogy.self_scalar special_xlogy.other_scalar",
         x_log_y);
  define(table, "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
         [](V x, V y) { return where(equals(x, 0) & ~is_nan(y), 0, x * log1p(y)); });
  define(table, "special_entr", [](V x) { return where(x < 0, -kInfinity, -x_log_y(x, x)); });
  table.define("logit special_logit", "self eps=None", [](const Call& call) {
    V x = widen(call.tensor("self"));
    if (call.given("eps") && call.real("eps") >= 0) {
      const DType dtype = floating(call.tensor("self").dtype());
      const double eps = as_double(rounded(call.real("eps"), dtype));
      x = where(x < eps, eps, minimum(x, as_double(rounded(1 - eps, dtype))));
    }
    return cast(log(x / (1 - x)), floating(call.tensor("self").dtype()));
  });

  define(table, "special_erf", [](V x) { return map(MapOp::Erf, x); });
  define(table, "special_expm1", expm1);
  define(table, "special_log1p", log1p);
  define(table, "erfc special_erfc", erfc);
  define(table, "special_erfcx", erfcx);
  define(table, "erfinv special_erfinv", erfinv);
  define(table, "special_ndtr", [](V x) { return 0.5 * erfc(x / -sqrt2); });
  define(table, "special_log_ndtr", log_ndtr);
  define(table, "lgamma special_gammaln", lgamma);
  define(table, "digamma special_digamma special_psi", digamma);
  define(table, "special_ndtri", ndtri);
  define(table, "special_zeta special_zeta.other_scalar special_zeta.self_scalar", zeta);
  table.define("polygamma special_polygamma", "n self", polygamma);
  table.define("polygamma_", "self n", polygamma);
  define(table, "igamma special_gammainc", [](V a, V x) { return incomplete_gammas(a, x).first; });
  define(table, "igammac special_gammaincc",
         [](V a, V x) { return incomplete_gammas(a, x).second; });
  table.define("mvlgamma special_multigammaln", "self p", [](const Call& call) {
    constexpr int64_t kLargestOrder = 1 << 16;
    const V x = widen(call.tensor("self"));
    const int64_t order = call.integer("p");
    if (order < 1 || order > kLargestOrder) fail("its p must be from 1 to {}", kLargestOrder);
    const V terms = lgamma(unsqueeze(x, x.rank()) - 0.5 * count_up(call.graph, order, x.dtype()));
    const double offset = static_cast<double>(order * (order - 1)) * 0.28618247146235004;  // ln π/4
    return cast(reshape(sum(terms, {x.rank()}), x.shape()) + offset,
                floating(call.tensor("self").dtype()));
  });
}

}  // namespace pumice::ops
