// What takes as many steps as a value says: orthogonal polynomials, and Euclid's algorithm.
#include "ops/functions.h"
#include "ops/repeat.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

struct Family {
  std::string_view name;
  Value (*first)(Value x);
  /// From the polynomials of degree k and k - 1.
  Value (*next)(Value x, Value k, Value now, Value before);
};

// A negative degree gives 0.
Value evaluate_family(const Family& family, const Call& call, bool is_shifted) {
  const DType dtype = floating(call.result_type({"x", "n"}));
  const Value given = widen(call.operand("x", dtype));
  const Value degree = map(MapOp::Trunc, call.operand("n", given.dtype()));
  const Value x = broadcast_to(is_shifted ? 2 * given - 1 : given,
                               broadcast_shapes(call.graph, given.shape(), degree.shape()));
  const auto is_open = [](Value k, Value n, Value now) {
    return (k < n) & (n < kInfinity) & ~is_nan(now);
  };
  const Value one = full(call.graph, {}, 1.0, x.dtype());
  const Values last = repeat_while(
      any_of(is_open(one, degree, x)), {family.first(x), full_like(x, 1.0), one}, {x, degree},
      [&](const Values& own) {
        const auto [now, before, k, at, n] = std::tuple(own[0], own[1], own[2], own[3], own[4]);
        const Value next = where(is_open(k, n, now), family.next(at, k, now, before), now);
        return Values{any_of(is_open(k + 1, n, next)), next, now, k + 1};
      });
  return cast(where(degree < 0, 0, where(equals(degree, 0), 1, last[0])), dtype);
}

Value greatest_common_divisor(Value a, Value b) {
  const Shape shape = broadcast_shapes(*a.graph, a.shape(), b.shape());
  const auto goes_on = [](Value rest) { return any_of(~equals(rest, 0)); };
  return abs(repeat_while(
      goes_on(b), {broadcast_to(a, shape), broadcast_to(b, shape)}, {}, [&](const Values& own) {
        const Value rest = map(MapOp::Rem, own[0], own[1]);  // which is 0 by 0
        return Values{goes_on(rest), where(equals(own[1], 0), own[0], own[1]), rest};
      })[0]);
}

}  // namespace

void define_polynomials(Table& table) {
  using V = Value;
  const auto chebyshev = [](V x, V, V now, V before) { return 2 * x * now - before; };
  for (const Family& family : std::initializer_list<Family>{
           {"chebyshev_polynomial_t", [](V x) { return x; }, chebyshev},
           {"chebyshev_polynomial_u", [](V x) { return 2 * x; }, chebyshev},
           {"chebyshev_polynomial_v", [](V x) { return 2 * x - 1; }, chebyshev},
           {"chebyshev_polynomial_w", [](V x) { return 2 * x + 1; }, chebyshev},
           {"hermite_polynomial_h", [](V x) { return 2 * x; },
            [](V x, V k, V now, V before) { return 2 * x * now - 2 * k * before; }},
           {"hermite_polynomial_he", [](V x) { return x; },
            [](V x, V k, V now, V before) { return x * now - k * before; }},
           {"laguerre_polynomial_l", [](V x) { return 1 - x; },
            [](V x, V k, V now, V before) {
              return ((2 * k + (1 - x)) * now - k * before) / (k + 1);
            }},
           {"legendre_polynomial_p", [](V x) { return x; },
            [](V x, V k, V now, V before) {
              return ((2 * k + 1) * x * now - k * before) / (k + 1);
            }}}) {
    for (const bool is_shifted : {false, true}) {
      if (is_shifted && !family.name.starts_with("chebyshev")) continue;
      table.define(fmt::format("special_{0}{1} special_{0}{1}.x_scalar special_{0}{1}.n_scalar",
                               is_shifted ? "shifted_" : "", family.name),
                   "x n",
                   [=](const Call& call) { return evaluate_family(family, call, is_shifted); });
    }
  }
  for (const bool is_multiple : {false, true}) {
    table.define(is_multiple ? "lcm" : "gcd", "self other", [=](const Call& call) {
      const DType dtype = call.result_type({"self", "other"});
      const V a = call.operand("self", dtype);
      const V b = call.operand("other", dtype);
      const V divisor = greatest_common_divisor(a, b);
      return is_multiple ? abs(a / divisor * b) : divisor;
    });
  }
}

}  // namespace pumice::ops
