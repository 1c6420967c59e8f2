// Bessel functions of order 0 and 1: a power series near 0, and Hankel's expansion far from it.
// The coefficients follow from the definitions in DLMF chapter 10.
#include <cmath>
#include <numbers>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// The sum of c[k] x^k, in which each coefficient is `ratio(k)` times the last, and then times
// `weight(k)`.
Value power_series(Value x, int terms, const std::function<double(double)>& ratio,
                   const std::function<double(int)>& weight = {}) {
  std::vector<double> coefficients(terms);
  double plain = 1;
  for (int k = 0; k < terms; plain *= ratio(++k))
    coefficients[terms - 1 - k] = weight ? plain * weight(k) : plain;
  return polynomial(x, coefficients);
}

double whole_digamma(int k) {
  return k == 1 ? -std::numbers::egamma : whole_digamma(k - 1) + 1.0 / (k - 1);
}

// J for a `sign` of -1 and I for 1, or with `is_weighted` the sum that Y and K have beside those.
Value series_near_zero(Value x, int order, int sign, bool is_weighted = false) {
  constexpr int kTerms = 22;
  const auto weight = [&](int k) {
    return is_weighted ? whole_digamma(k + 1) + whole_digamma(k + order + 1) : 1;
  };
  const Value sum = power_series(
      x * x * (sign / 16.0), kTerms, [&](double k) { return 4 / (k * (k + order)); }, weight);
  return order == 0 ? sum : 0.5 * x * sum;
}

// The terms of Hankel's expansion in `inverse`, each times `weight`.
Value hankel(Value inverse, int order, const std::function<double(int)>& weight = {}) {
  constexpr int kTerms = 13;
  return power_series(
      inverse, kTerms, [&](double k) { return (4 * order - (2 * k - 1) * (2 * k - 1)) / (8 * k); },
      weight);
}

// J, or Y for the second kind, of x >= 0.
Value oscillating(Value x, int order, bool is_second_kind) {
  using std::numbers::pi;
  constexpr double kFar = 6;
  const Value p = hankel(1 / x, order, [](int k) { return k % 2 == 0 ? 1 - k % 4 : 0; });
  const Value q = hankel(1 / x, order, [](int k) { return k % 2 == 1 ? 2 - k % 4 : 0; });
  const double lag = (order + (is_second_kind ? 1.5 : 0.5)) * pi / 2;
  const Value far = sqrt(2 / pi / x) * ((p * std::cos(lag) + q * std::sin(lag)) * cos(x) +
                                        (p * std::sin(lag) - q * std::cos(lag)) * sin(x));
  Value near = series_near_zero(x, order, -1);
  if (is_second_kind) {
    near = (2 * log(0.5 * x) * near - series_near_zero(x, order, -1, true)) / pi;
    if (order == 1) near = where(equals(x, 0), -kInfinity, near - 2 / pi / x);
  }
  return where(x < kFar, near, far);
}

// I, times e^-|x| if `is_scaled`.
Value growing(Value given, int order, bool is_scaled) {
  constexpr double kFar = 9;
  const Value x = abs(given);
  const Value far = hankel(-1 / x, order) * rsqrt(2 * std::numbers::pi * x);
  const Value near = series_near_zero(x, order, 1);
  const Value value =
      is_scaled ? where(x < kFar, near * exp(-x), far) : where(x < kFar, near, far * exp(x));
  return order == 0 ? value : copy_sign(value, given);
}

// K, times e^x if `is_scaled`. From 1 on it is an integral over a bell curve, by the trapezoid
// rule.
Value decaying(Value x, int order, bool is_scaled) {
  constexpr double kStep = 0.4;
  Value far = kStep * rsqrt(2 * x);
  for (int i = 1; i <= 11; ++i) {
    const double square = std::pow(i * kStep, 2);
    far = far + 2 * kStep * std::exp(-square) * (1 + order * square / x) * rsqrt(2 * x + square);
  }
  const Value both =
      log(0.5 * x) * series_near_zero(x, order, 1) - 0.5 * series_near_zero(x, order, 1, true);
  const Value near = where(equals(x, 0), kInfinity, order == 0 ? -both : 1 / x + both);
  return is_scaled ? where(x < 1, near * exp(x), far) : where(x < 1, near, far * exp(-x));
}

Value kaiser_window(const Call& call) {
  const Expr length = call.size("window_length");
  const Value own =
      count_up(call.graph, length, length.is_constant() ? DType::Float64 : DType::Float32);
  const Value from_middle =
      2 * own / size_like(own, max(length - (call.flag("periodic") ? 0 : 1), 1)) - 1;
  const Value beta = call.operand("beta", own.dtype());
  const Value values =
      growing(beta * sqrt(1 - from_middle * from_middle), 0, false) / growing(beta, 0, false);
  return cast(where(equals(size_like(own, length), 1), 1, values),
              call.dtype("dtype", DType::Float32));
}

}  // namespace

void define_bessel(Table& table) {
  const auto define = [&](std::string_view overloads, const std::function<Value(Value)>& function) {
    table.define(overloads, "self", [=](const Call& call) {
      return cast(function(widen(call.tensor("self"))), floating(call.tensor("self").dtype()));
    });
  };
  for (const int n : {0, 1}) {
    const auto named = [&](std::string_view names) { return fmt::format(fmt::runtime(names), n); };
    define(named("special_bessel_j{}"), [=](Value x) {
      const Value value = oscillating(abs(x), n, false);
      return n == 0 ? value : where(x < 0, -value, value);
    });
    define(named("special_bessel_y{}"), [=](Value x) { return oscillating(x, n, true); });
    define(named("special_i{0} special_modified_bessel_i{0}"),
           [=](Value x) { return growing(x, n, false); });
    define(named("special_i{}e"), [=](Value x) { return growing(x, n, true); });
    define(named("special_modified_bessel_k{}"), [=](Value x) { return decaying(x, n, false); });
    define(named("special_scaled_modified_bessel_k{}"),
           [=](Value x) { return decaying(x, n, true); });
  }
  define("i0", [](Value x) { return growing(x, 0, false); });
  define("special_spherical_bessel_j0",
         [](Value x) { return where(equals(x, 0), 1, where(is_infinite(x), 0, sin(x) / x)); });
  table.define(
      "kaiser_window kaiser_window.periodic kaiser_window.beta",
      "window_length periodic=True beta=12.0 dtype=None layout=None device=None pin_memory=None",
      kaiser_window);
}

}  // namespace pumice::ops
