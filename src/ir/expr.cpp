// Polynomial arithmetic. Division, remainder and comparison are in simplify.cpp.
#include "ir/expr.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/overflow.h"
#include "ir/limits.h"

namespace pumice {

struct Expr::Body {
  std::vector<Term> terms;
  int64_t min = 0;
  int64_t max = 0;
  int64_t hint = 0;
  int64_t complexity = 0;
  uint64_t indices = 0;
  bool uses_symbols = false;
  size_t hash = 0;
};

namespace {

using Kind = Atom::Kind;

// Bounds saturate here, which leaves room to add two of them.
constexpr int64_t kUnbounded = int64_t{1} << 61;

int64_t saturate(int64_t value) { return std::clamp(value, -kUnbounded, kUnbounded); }

int64_t saturated_product(int64_t a, int64_t b) {
  return saturate(exact_product(a, b).value_or((a < 0) == (b < 0) ? kUnbounded : -kUnbounded));
}

// Expressions are walked recursively, and one that uses itself twice doubles at each step.
void check_complexity(int64_t operations) {
  if (operations > limits::kIndexOperations)
    fail("an index has more than the limit of {} operations", limits::kIndexOperations);
}

struct Interval {
  int64_t min;
  int64_t max;
};

Interval operator*(Interval a, Interval b) {
  const auto [low, high] =
      std::minmax({saturated_product(a.min, b.min), saturated_product(a.min, b.max),
                   saturated_product(a.max, b.min), saturated_product(a.max, b.max)});
  return {low, high};
}

Interval range_of(Kind kind, const Expr& a, const Expr& b) {
  if (kind == Kind::IsNegative) return {0, 1};
  if (kind == Kind::Min) return {std::min(a.min(), b.min()), std::min(a.max(), b.max())};
  if (kind == Kind::Max) return {std::max(a.min(), b.min()), std::max(a.max(), b.max())};
  if (b.min() < 0) return {-kUnbounded, kUnbounded};
  if (kind == Kind::Mod) {
    const int64_t largest = std::max<int64_t>(b.max() - 1, 0);
    return {0, a.min() >= 0 ? std::min(a.max(), largest) : largest};
  }
  const int64_t low = std::max<int64_t>(b.min(), 1);
  const int64_t high = std::max<int64_t>(b.max(), 1);
  const auto [smallest, largest] = std::minmax(
      {evaluate_operation(kind, a.min(), low), evaluate_operation(kind, a.min(), high),
       evaluate_operation(kind, a.max(), low), evaluate_operation(kind, a.max(), high)});
  return {a.min() <= -kUnbounded ? -kUnbounded : smallest,
          a.max() >= kUnbounded ? kUnbounded : largest};
}

template <typename T>
int order(const T& a, const T& b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

int compare(const Expr& a, const Expr& b) {
  if (int c = order(a.hash(), b.hash())) return c;
  if (int c = order(a.offset(), b.offset())) return c;
  if (int c = order(a.terms().size(), b.terms().size())) return c;
  if (a.terms().data() == b.terms().data()) return 0;
  for (size_t i = 0; i < a.terms().size(); ++i) {
    if (int c = order(a.terms()[i].coefficient, b.terms()[i].coefficient)) return c;
    if (int c = compare_factors(a.terms()[i], b.terms()[i])) return c;
  }
  return 0;
}

void sort_factors(Term& term) {
  std::ranges::sort(term.factors,
                    [](const AtomPtr& a, const AtomPtr& b) { return compare(*a, *b) < 0; });
  const auto repeated_condition = [](const AtomPtr& a, const AtomPtr& b) {
    return a->kind == Kind::IsNegative && compare(*a, *b) == 0;
  };
  term.factors.erase(std::ranges::unique(term.factors, repeated_condition).begin(),
                     term.factors.end());
}

Expr apply(Kind kind, const Expr& a, const Expr& b) {
  switch (kind) {
    case Kind::FloorDiv: return a / b;
    case Kind::Mod: return a % b;
    case Kind::Min: return min(a, b);
    case Kind::Max: return max(a, b);
    default: return less(a, 0);
  }
}

std::string to_string(const Atom& atom) {
  const auto operand = [](const Expr& e) {
    return e.is_constant() || e.atom() ? pumice::to_string(e) : "(" + pumice::to_string(e) + ")";
  };
  switch (atom.kind) {
    case Kind::Symbol: return fmt::format("s{}", atom.id);
    case Kind::Index: return fmt::format("i{}", atom.id);
    case Kind::FloorDiv: return fmt::format("({} // {})", operand(atom.a), operand(atom.b));
    case Kind::Mod: return fmt::format("({} % {})", operand(atom.a), operand(atom.b));
    case Kind::Min: return fmt::format("min({}, {})", operand(atom.a), operand(atom.b));
    case Kind::Max: return fmt::format("max({}, {})", operand(atom.a), operand(atom.b));
    default: return fmt::format("({} < 0)", pumice::to_string(atom.a));
  }
}

}  // namespace

int compare(const Atom& a, const Atom& b) {
  if (&a == &b) return 0;
  if (int c = order(a.kind, b.kind)) return c;
  if (int c = order(a.id, b.id)) return c;
  if (int c = compare(a.a, b.a)) return c;
  return compare(a.b, b.b);
}

int compare_factors(const Term& a, const Term& b) {
  if (int c = order(b.factors.size(), a.factors.size())) return c;
  for (size_t i = 0; i < a.factors.size(); ++i) {
    if (int c = compare(*a.factors[i], *b.factors[i])) return c;
  }
  return 0;
}

int64_t checked_add(int64_t a, int64_t b) {
  const std::optional<int64_t> sum = exact_sum(a, b);
  if (!sum) fail("a size overflows: {} + {}", a, b);
  return *sum;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  const std::optional<int64_t> product = exact_product(a, b);
  if (!product) fail("a size overflows: {} * {}", a, b);
  return *product;
}

int64_t evaluate_operation(Kind kind, int64_t a, int64_t b) {
  if (kind == Kind::Min) return std::min(a, b);
  if (kind == Kind::Max) return std::max(a, b);
  if (kind == Kind::IsNegative) return a < 0 ? 1 : 0;
  if (b == 0) return 0;
  if (b == -1) return kind == Kind::Mod ? 0 : checked_multiply(a, -1);
  const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
  if (kind == Kind::Mod) return a % b + (rounded_up ? b : 0);
  return a / b - (rounded_up ? 1 : 0);
}

Expr unsimplified(Kind kind, const Expr& a, const Expr& b) {
  const Interval range = range_of(kind, a, b);
  if (range.min == range.max && std::abs(range.min) < kUnbounded) return range.min;
  return Expr::of(std::make_shared<Atom>(
      Atom{.kind = kind,
           .a = a,
           .b = b,
           .min = range.min,
           .max = range.max,
           .hint = evaluate_operation(kind, a.hint(), b.hint()),
           .complexity = saturate(1 + a.complexity() + b.complexity()),
           .indices = a.indices() | b.indices(),
           .uses_symbols = a.uses_symbols() || b.uses_symbols(),
           .hash = hash_combine(hash_combine(static_cast<size_t>(kind), a.hash()), b.hash())}));
}

Expr Expr::symbol(int id, int64_t min, int64_t max, int64_t hint) {
  return of(std::make_shared<Atom>(Atom{.kind = Kind::Symbol,
                                        .id = id,
                                        .min = min,
                                        .max = max,
                                        .hint = hint,
                                        .uses_symbols = true,
                                        .hash = hash_combine(101, id)}));
}

Expr Expr::index(int id, const Expr& extent) {
  if (id >= kIndexIds) fail("an expression needs more than {} indices", kIndexIds);
  if (extent.max() <= 1) return 0;
  return of(std::make_shared<Atom>(Atom{.kind = Kind::Index,
                                        .id = id,
                                        .a = extent,
                                        .max = extent.max() - 1,
                                        .indices = uint64_t{1} << id,
                                        .hash = hash_combine(extent.hash(), id)}));
}

Expr Expr::of(AtomPtr atom) { return sum({Term{1, {std::move(atom)}}}, 0); }

Expr Expr::sum(std::vector<Term> terms, int64_t offset) {
  for (Term& term : terms) sort_factors(term);
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });

  Body body;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      offset = checked_add(offset, term.coefficient);
    } else if (!body.terms.empty() && compare_factors(body.terms.back(), term) == 0) {
      body.terms.back().coefficient = checked_add(body.terms.back().coefficient, term.coefficient);
    } else {
      body.terms.push_back(std::move(term));
    }
  }
  std::erase_if(body.terms, [](const Term& term) { return term.coefficient == 0; });

  Expr result(offset);
  if (body.terms.empty()) return result;
  body.min = body.max = body.hint = saturate(offset);
  body.hash = result.hash();
  for (const Term& term : body.terms) {
    Interval range{term.coefficient, term.coefficient};
    int64_t hint = term.coefficient;
    body.hash = hash_combine(body.hash, term.coefficient);
    for (const AtomPtr& factor : term.factors) {
      range = range * Interval{factor->min, factor->max};
      hint = saturated_product(hint, factor->hint);
      body.complexity = saturate(body.complexity + factor->complexity);
      body.indices |= factor->indices;
      body.uses_symbols |= factor->uses_symbols;
      body.hash = hash_combine(body.hash, factor->hash);
    }
    const bool no_floor = body.min <= -kUnbounded || range.min <= -kUnbounded;
    const bool no_ceiling = body.max >= kUnbounded || range.max >= kUnbounded;
    body.min = no_floor ? -kUnbounded : saturate(body.min + range.min);
    body.max = no_ceiling ? kUnbounded : saturate(body.max + range.max);
    body.hint = saturate(body.hint + hint);
  }
  check_complexity(body.complexity);
  result.body_ = std::make_shared<Body>(std::move(body));
  return result;
}

std::span<const Term> Expr::terms() const {
  return body_ ? std::span<const Term>(body_->terms) : std::span<const Term>();
}

const Atom* Expr::atom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

int64_t Expr::min() const { return body_ ? body_->min : offset_; }
int64_t Expr::max() const { return body_ ? body_->max : offset_; }
int64_t Expr::hint() const { return body_ ? body_->hint : offset_; }
uint64_t Expr::indices() const { return body_ ? body_->indices : 0; }
bool Expr::uses_symbols() const { return body_ && body_->uses_symbols; }
int64_t Expr::complexity() const { return body_ ? body_->complexity : 0; }
size_t Expr::hash() const { return body_ ? body_->hash : hash_combine(7, offset_); }

int64_t Expr::evaluate(const Sizes& sizes, std::span<const int64_t> indices) const {
  int64_t total = offset_;
  for (const Term& term : terms()) {
    int64_t product = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      int64_t value = 0;
      if (factor->kind == Kind::Symbol) {
        value = sizes.at(factor->id);
      } else if (factor->kind == Kind::Index) {
        value = factor->id < std::ssize(indices) ? indices[factor->id] : 0;
      } else {
        value = evaluate_operation(factor->kind, factor->a.evaluate(sizes, indices),
                                   factor->b.evaluate(sizes, indices));
      }
      product = checked_multiply(product, value);
    }
    total = checked_add(total, product);
  }
  return total;
}

Expr Expr::substitute(const std::function<std::optional<Expr>(const Atom&)>& replacement) const {
  if (is_constant()) return *this;
  std::vector<Term> expanded;
  int64_t offset = offset_;
  for (const Term& term : terms()) {
    Expr product = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      if (factor->kind != Kind::Symbol && factor->kind != Kind::Index) {
        product = product * apply(factor->kind, factor->a.substitute(replacement),
                                  factor->b.substitute(replacement));
      } else if (const auto value = replacement(*factor)) {
        product = product * *value;
      } else if (factor->kind == Kind::Index && !factor->a.is_constant()) {
        product = product * index(factor->id, factor->a.substitute(replacement));
      } else {
        product = product * of(factor);
      }
    }
    expanded.insert(expanded.end(), product.terms().begin(), product.terms().end());
    offset = checked_add(offset, product.offset());
  }
  return rejoin_digits(sum(std::move(expanded), offset));
}

Expr Expr::at(std::span<const Expr> values) const {
  if (indices() == 0) return *this;
  return substitute([&](const Atom& variable) -> std::optional<Expr> {
    if (variable.kind == Kind::Index && variable.id < std::ssize(values)) {
      return values[variable.id];
    }
    return std::nullopt;
  });
}

Expr Expr::with_index(int id, const Expr& value) const {
  if (!uses_index(id)) return *this;
  return substitute([&](const Atom& variable) {
    return variable.kind == Kind::Index && variable.id == id ? std::optional(value) : std::nullopt;
  });
}

Expr Expr::with_sizes(const Sizes& sizes) const {
  if (sizes.empty()) return *this;
  return substitute([&](const Atom& variable) -> std::optional<Expr> {
    if (variable.kind == Kind::Symbol) return sizes.at(variable.id);
    return std::nullopt;
  });
}

bool operator==(const Expr& a, const Expr& b) { return compare(a, b) == 0; }

Expr operator+(const Expr& a, const Expr& b) {
  if (b.is_constant() && b.offset() == 0) return a;
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Expr::sum(std::move(terms), checked_add(a.offset(), b.offset()));
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

Expr operator*(const Expr& a, const Expr& b) {
  if (a.is_constant() && a.offset() == 1) return b;
  if (b.is_constant() && b.offset() == 1) return a;
  check_complexity(std::ssize(a.terms()) * std::ssize(b.terms()));
  std::vector<Term> terms;
  for (const Term& left : a.terms()) {
    for (const Term& right : b.terms()) {
      terms.push_back({checked_multiply(left.coefficient, right.coefficient), left.factors});
      auto& factors = terms.back().factors;
      factors.insert(factors.end(), right.factors.begin(), right.factors.end());
    }
  }
  for (const auto& [varying, scale] : {std::pair{&a, b.offset()}, std::pair{&b, a.offset()}}) {
    if (scale == 0) continue;
    for (const Term& term : varying->terms()) {
      terms.push_back({checked_multiply(term.coefficient, scale), term.factors});
    }
  }
  return Expr::sum(std::move(terms), checked_multiply(a.offset(), b.offset()));
}

void collect_symbols(const Expr& expr, std::set<int>& symbols) {
  for (const Term& term : expr.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->kind == Atom::Kind::Symbol) symbols.insert(atom->id);
      if (atom->kind == Atom::Kind::Symbol || !atom->uses_symbols) continue;
      collect_symbols(atom->a, symbols);
      collect_symbols(atom->b, symbols);
    }
  }
}

std::string to_string(const Expr& a) {
  std::vector<std::string> terms;
  for (const Term& term : a.terms()) {
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(std::to_string(term.coefficient));
    for (const AtomPtr& factor : term.factors) factors.push_back(to_string(*factor));
    terms.push_back(fmt::format("{}", fmt::join(factors, "*")));
  }
  if (a.offset() != 0 || terms.empty()) terms.push_back(std::to_string(a.offset()));
  return fmt::format("{}", fmt::join(terms, " + "));
}

}  // namespace pumice
