// Division, remainder and comparison, simplified by what is known of each operand's range. This
// is what turns a chain of reshapes back into plain strides.
#include <algorithm>
#include <numeric>

#include "ir/expr.h"

namespace pumice {
namespace {

using Kind = Atom::Kind;

Expr of_term(Term term) { return Expr::sum({std::move(term)}, 0); }

Expr bound(const Expr& a, bool upper);

Expr bound(const AtomPtr& atom, bool upper) {
  if (atom->indices == 0) return Expr::of(atom);
  if (atom->kind == Kind::FloorDiv && atom->b.indices() == 0 && atom->b.min() >= 0) {
    return bound(atom->a, upper) / atom->b;
  }
  if (upper && atom->kind == Kind::Index) return atom->a - 1;
  if (upper && atom->kind == Kind::Mod && atom->b.uses_symbols()) return bound(atom->b, true) - 1;
  if (upper && atom->kind == Kind::Min && atom->b.indices() == 0) return atom->b;
  return upper ? atom->max : atom->min;
}

// A bound on `a` in terms of sizes alone, which knows that an index is below a symbolic extent.
Expr bound(const Expr& a, bool upper) {
  if (a.indices() == 0) return a;
  constexpr int64_t kLargestUsefulBound = int64_t{1} << 40;
  Expr total = a.offset();
  for (const Term& term : a.terms()) {
    const bool largest = upper == (term.coefficient > 0);
    Expr product = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      const Expr limit = bound(factor, largest);
      const bool sign_is_unknown = term.factors.size() > 1 && factor->min < 0;
      if (sign_is_unknown || std::abs(limit.offset()) > kLargestUsefulBound) {
        return upper ? a.max() : a.min();
      }
      product = product * limit;
    }
    total = total + product;
  }
  return total;
}

bool provably_below(const Expr& a, const Expr& limit) {
  return provably_nonnegative(a) && provably_nonnegative(limit - 1 - a);
}

std::optional<Term> divide(Term dividend, const Term& divisor) {
  if (dividend.coefficient % divisor.coefficient != 0) return std::nullopt;
  dividend.coefficient /= divisor.coefficient;
  for (const AtomPtr& factor : divisor.factors) {
    const auto match = std::ranges::find_if(
        dividend.factors, [&](const AtomPtr& other) { return compare(*factor, *other) == 0; });
    if (match == dividend.factors.end()) return std::nullopt;
    dividend.factors.erase(match);
  }
  return dividend;
}

struct Division {
  Expr quotient;
  Expr remainder;
};

// Finds a == quotient * b + remainder by long division of polynomials.
Division long_division(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    std::vector<Term> quotient;
    std::vector<Term> remainder;
    for (const Term& term : a.terms()) {
      const auto part = divide(term, {b.offset(), {}});
      (part ? quotient : remainder).push_back(part.value_or(term));
    }
    return {Expr::sum(quotient, evaluate_operation(Kind::FloorDiv, a.offset(), b.offset())),
            Expr::sum(remainder, evaluate_operation(Kind::Mod, a.offset(), b.offset()))};
  }
  Division result{0, a};
  for (size_t i = 0; i < result.remainder.terms().size();) {
    if (const auto part = divide(result.remainder.terms()[i], b.terms()[0])) {
      result.quotient = result.quotient + of_term(*part);
      result.remainder = result.remainder - of_term(*part) * b;
    } else {
      ++i;  // Later steps only touch lower terms, so this one stays.
    }
  }
  return result;
}

int64_t content(const Expr& a) {
  int64_t divisor = a.offset();
  for (const Term& term : a.terms()) divisor = std::gcd(divisor, term.coefficient);
  return std::abs(divisor);
}

struct Digits {
  int64_t base;
  Expr high;
  Expr low;
};

// Writes `a` as high * base + low with 0 <= low < base, for a base that divides `multiple`.
std::optional<Digits> split_digits(const Expr& a, int64_t multiple) {
  std::vector<int64_t> bases;
  for (const Term& term : a.terms()) bases.push_back(std::gcd(term.coefficient, multiple));
  std::ranges::sort(bases, std::greater());
  for (const int64_t base : bases) {
    if (base <= 1) break;
    const auto [high, low] = long_division(a, base);
    if (low.min() >= 0 && low.max() < base) return Digits{base, high, low};
  }
  return std::nullopt;
}

// The operation on `a` that is `a`'s only term, if that has the given kind.
const Atom* sole_operation(const Expr& a, Kind kind) {
  const Expr varying = a - a.offset();
  const bool matches = varying.atom() && varying.atom()->kind == kind;
  return matches && varying.atom()->b.min() >= 0 ? a.terms()[0].factors[0].get() : nullptr;
}

}  // namespace

bool provably_nonnegative(const Expr& a) {
  return a.min() >= 0 || (a.max() >= 0 && a.indices() != 0 && bound(a, false).min() >= 0);
}

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  const auto [quotient, remainder] = long_division(a, b);
  return remainder == 0 ? std::optional(quotient) : std::nullopt;
}

Expr operator/(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) {
    return evaluate_operation(Kind::FloorDiv, a.offset(), b.offset());
  }
  if (b == 0) return 0;
  if (b == 1) return a;
  if (b.min() < 0) return unsimplified(Kind::FloorDiv, a, b);
  const auto [quotient, rest] = long_division(a, b);
  if (rest == 0 || provably_below(rest, b)) return quotient;
  if (provably_below(rest + b, b)) return quotient - 1;
  if (const auto digits = split_digits(rest, content(b))) {
    return quotient + digits->high / (b / digits->base);
  }
  if (const Atom* inner = sole_operation(rest, Kind::FloorDiv)) {
    return quotient + (inner->a + rest.offset() * inner->b) / (inner->b * b);
  }
  if (const Atom* inner = sole_operation(rest, Kind::Mod); inner && rest.offset() == 0) {
    if (const auto count = exact_quotient(inner->b, b)) return quotient + inner->a / b % *count;
  }
  return quotient + unsimplified(Kind::FloorDiv, rest, b);
}

Expr operator%(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) {
    return evaluate_operation(Kind::Mod, a.offset(), b.offset());
  }
  if (b == 0 || b == 1) return 0;
  if (b.min() < 0) return unsimplified(Kind::Mod, a, b);
  Expr rest = long_division(a, b).remainder;
  if (rest == 0 || provably_below(rest, b)) return rest;
  if (const auto digits = split_digits(rest, content(b))) {
    return digits->high % (b / digits->base) * digits->base + digits->low;
  }
  for (const Term& term : rest.terms()) {
    const Atom& inner = *term.factors[0];
    if (term.factors.size() == 1 && inner.kind == Kind::Mod &&
        exact_quotient(inner.b * term.coefficient, b)) {
      return (rest - of_term(term) + inner.a * term.coefficient) % b;
    }
  }
  return unsimplified(Kind::Mod, rest, b);
}

Expr rejoin_digits(const Expr& a) {
  if (a.terms().size() < 2) return a;
  for (const Term& term : a.terms()) {
    for (size_t i = 0; i < term.factors.size(); ++i) {
      const Atom& digit = *term.factors[i];
      if (digit.kind != Kind::Mod) continue;
      Term scale = term;
      scale.factors.erase(scale.factors.begin() + static_cast<std::ptrdiff_t>(i));
      const Expr expanded = digit.a - digit.a / digit.b * digit.b;
      const Expr joined = a + of_term(scale) * (expanded - Expr::of(term.factors[i]));
      if (joined.complexity() < a.complexity() - digit.complexity + digit.a.complexity()) {
        return rejoin_digits(joined);
      }
    }
  }
  return a;
}

Expr ceil_div(const Expr& a, const Expr& b) { return (a + b - 1) / b; }

Expr min(const Expr& a, const Expr& b) {
  if (a.max() <= b.min()) return a;
  if (b.max() <= a.min()) return b;
  if (provably_nonnegative(b - a)) return a;
  if (provably_nonnegative(a - b)) return b;
  return unsimplified(Kind::Min, a, b);
}

Expr max(const Expr& a, const Expr& b) {
  if (a.max() <= b.min()) return b;
  if (b.max() <= a.min()) return a;
  if (provably_nonnegative(b - a)) return b;
  if (provably_nonnegative(a - b)) return a;
  return unsimplified(Kind::Max, a, b);
}

Expr less(const Expr& a, const Expr& b) {
  if (a.max() < b.min()) return 1;
  if (a.min() >= b.max()) return 0;
  const Expr difference = a - b;
  if (provably_nonnegative(difference)) return 0;
  if (provably_nonnegative(-1 - difference)) return 1;
  if (const auto digits = split_digits(difference, 0)) return less(digits->high, 0);
  return unsimplified(Kind::IsNegative, difference);
}

Expr equal(const Expr& a, const Expr& b) { return a == b ? 1 : less(a, b + 1) * less(b, a + 1); }

Expr within(const Expr& a, const Expr& extent) { return less(-1, a) * less(a, extent); }

}  // namespace pumice
