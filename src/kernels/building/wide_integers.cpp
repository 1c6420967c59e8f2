#include "kernels/building/wide_integers.h"

#include <algorithm>
#include <cmath>

namespace pumice {
namespace {

constexpr double kBeyond32Bits = 0x1p31;
constexpr double kBeyond64Bits = 0x1p63;

bool is_variable(const Atom& atom) {
  return atom.kind == Atom::Kind::Symbol || atom.kind == Atom::Kind::Index;
}

// Bounds on magnitudes, in doubles, which cannot overflow.
class Magnitudes {
 public:
  explicit Magnitudes(const Sizes& sizes) : sizes_(sizes) {}

  double largest() const { return largest_; }

  double of(const Expr& expr) {
    double total = std::abs(static_cast<double>(expr.offset()));
    for (const Term& term : expr.terms()) {
      double product = std::abs(static_cast<double>(term.coefficient));
      for (const AtomPtr& factor : term.factors) product *= of(*factor);
      total += product;
    }
    largest_ = std::max(largest_, total);
    return total;
  }

 private:
  double of(const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) return std::abs(static_cast<double>(sizes_.at(atom.id)));
    if (atom.kind == Atom::Kind::Index) return static_cast<double>(atom.a.evaluate(sizes_));
    const double a = of(atom.a);
    const double b = of(atom.b);
    if (largest_ >= kBeyond64Bits || atom.kind == Atom::Kind::IsNegative) return 1;
    if (atom.indices == 0) {
      return std::abs(static_cast<double>(
          evaluate_operation(atom.kind, atom.a.evaluate(sizes_), atom.b.evaluate(sizes_))));
    }
    if (atom.kind == Atom::Kind::Mod) return b;
    if (atom.kind != Atom::Kind::FloorDiv) return std::max(a, b);
    const int64_t divisor = atom.b.indices() == 0 ? std::abs(atom.b.evaluate(sizes_)) : 1;
    return std::ceil(a / static_cast<double>(std::max<int64_t>(divisor, 1)));
  }

  const Sizes& sizes_;
  double largest_ = 0;  // of all so far, and of the steps towards them
};

}  // namespace

std::vector<Expr> find_exact_integers(const Kernel& kernel) {
  std::vector<Expr> exact;
  std::set<size_t> hashes;
  const auto add = [&](const Expr& expr) {
    if (hashes.insert(expr.hash()).second || std::ranges::count(exact, expr) == 0)
      exact.push_back(expr);
  };
  const auto add_operations = [&](const Expr& expr) {
    for (const Term& term : expr.terms()) {
      for (const AtomPtr& factor : term.factors) {
        if (!is_variable(*factor)) add(Expr::of(factor));
      }
    }
  };
  for (const Expr& extent :
       {kernel.batch, kernel.rows, kernel.columns, kernel.depth, kernel.keys, kernel.shares})
    add_operations(extent);
  for (const Scalar& scalar : kernel.scalars) {
    scalar.kind == Scalar::Kind::Index ? add(scalar.index) : add_operations(scalar.index);
    add_operations(scalar.guard);
  }
  for (const Store& store : kernel.stores) {
    add_operations(store.offset);
    add_operations(store.guard);
  }
  return exact;
}

bool needs_wide_integers(const Kernel& kernel, const Sizes& sizes) {
  Magnitudes magnitudes(sizes);
  for (const Expr& expr : kernel.exact_integers) magnitudes.of(expr);
  if (magnitudes.largest() >= kBeyond64Bits)
    fail<DoesNotFit>("its arithmetic on sizes outgrows 64 bits");
  return magnitudes.largest() >= kBeyond32Bits;
}

}  // namespace pumice
