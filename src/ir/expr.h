#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/arithmetic.h"

namespace pumice {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

/// `coefficient` times a product of atoms.
struct Term {
  int64_t coefficient;
  std::vector<AtomPtr> factors;
};

/// The value of each size symbol, by id.
using Sizes = std::vector<int64_t>;

/// An integer expression over size symbols and loop indices: a size, an offset or a condition
/// (0 or 1). It is always held simplified, as a polynomial in canonical order, so that equal
/// expressions usually compare equal.
class Expr {
 public:
  /// Index ids are below this, so that a set of them is one word.
  static constexpr int kIndexIds = 64;

  Expr(int64_t value = 0) : offset_(value) {}
  /// A dynamic size in [min, max], whose value in the exported example was `hint`.
  static Expr symbol(int id, int64_t min, int64_t max, int64_t hint);
  /// A loop index in [0, extent).
  static Expr index(int id, const Expr& extent);
  /// The sum of `terms` and `offset`, in any order.
  static Expr sum(std::vector<Term> terms, int64_t offset);
  static Expr of(AtomPtr atom);

  std::span<const Term> terms() const;
  int64_t offset() const { return offset_; }
  bool is_constant() const { return body_ == nullptr; }
  /// The atom, when the expression is exactly one.
  const Atom* atom() const;

  int64_t min() const;
  int64_t max() const;
  /// The value at the example's sizes, with every index at 0.
  int64_t hint() const;
  /// A bit for each index id that occurs.
  uint64_t indices() const;
  bool uses_index(int id) const { return (indices() >> id & 1) != 0; }
  bool uses_symbols() const;
  /// The number of atoms when written out, which bounds the cost of generated code.
  int64_t complexity() const;
  size_t hash() const;

  int64_t evaluate(const Sizes& sizes, std::span<const int64_t> indices = {}) const;
  /// Replaces each variable for which `replacement` has a value, all at once.
  Expr substitute(const std::function<std::optional<Expr>(const Atom&)>& replacement) const;
  /// Replaces index `i` by `values[i]`.
  Expr at(std::span<const Expr> values) const;
  Expr with_index(int id, const Expr& value) const;
  Expr with_sizes(const Sizes& sizes) const;

  friend bool operator==(const Expr& a, const Expr& b);

 private:
  struct Body;
  int64_t offset_;
  std::shared_ptr<const Body> body_;
};

/// What a polynomial cannot express.
struct Atom {
  enum class Kind : uint8_t { Symbol, Index, FloorDiv, Mod, Min, Max, IsNegative };

  Kind kind = Kind::Symbol;
  int id = 0;  // of a Symbol or an Index
  Expr a;      // the first operand, or the extent of an Index
  Expr b;
  int64_t min = 0;
  int64_t max = 0;
  int64_t hint = 0;
  int64_t complexity = 1;
  uint64_t indices = 0;
  bool uses_symbols = false;
  size_t hash = 0;
};

/// A total order on atoms: negative, zero or positive.
int compare(const Atom& a, const Atom& b);
/// Graded lexicographic order on the factors of two terms.
int compare_factors(const Term& a, const Term& b);
/// An operation on `a` and `b` as it stands. The functions below simplify first.
Expr unsimplified(Atom::Kind kind, const Expr& a, const Expr& b = 0);
/// These fail where the result overflows.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_multiply(int64_t a, int64_t b);
int64_t evaluate_operation(Atom::Kind kind, int64_t a, int64_t b);

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
/// Division and remainder round towards minus infinity, as in Python. By zero, both give 0.
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
/// Conditions are 0 or 1, so `*` is "and" and `1 - c` is "not".
Expr less(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);
/// The condition 0 <= a < extent.
Expr within(const Expr& a, const Expr& extent);
/// Joins `x / c * c` and `x % c` back into `x`.
Expr rejoin_digits(const Expr& a);

bool provably_nonnegative(const Expr& a);
/// `a / b`, when that is known to leave no remainder.
std::optional<Expr> exact_quotient(const Expr& a, const Expr& b);

void collect_symbols(const Expr& expr, std::set<int>& symbols);
std::string to_string(const Expr& a);

}  // namespace pumice
