#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/fail.h"
#include "ir/dtype.h"
#include "ir/expr.h"

namespace pumice {

using Shape = std::vector<Expr>;
/// One expression for each axis of a tensor.
using Coordinates = std::vector<Expr>;

/// The rank of any tensor in a graph. Windows double a model's own ranks.
constexpr int kMaxRank = 16;

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;
  /// The axes from outermost to innermost in memory; empty for row-major.
  std::vector<int> dim_order;

  int rank() const { return static_cast<int>(shape.size()); }
  Expr size() const;
  Expr nbytes() const;
  /// The same as numbers, which is far quicker than evaluating those.
  int64_t size_at(const Sizes& sizes) const;
  int64_t nbytes_at(const Sizes& sizes) const;
  Shape strides() const;
  /// The position, in elements, of the element at `coordinates`.
  Expr offset(std::span<const Expr> coordinates) const;

  bool operator==(const TensorType&) const = default;
};

/// The type of the node that holds a tensor of `type`, which may be complex.
TensorType as_real(TensorType type);

Expr product(std::span<const Expr> sizes);
/// A loop index for each axis, with ids counted from `first_id`.
Coordinates axes_of(const Shape& shape, int first_id = 0);
/// The row-major position of `coordinates`, and its inverse.
Expr flatten(std::span<const Expr> coordinates, const Shape& shape);
Coordinates unflatten(const Expr& position, const Shape& shape);
/// `coordinates`, with index `i` replaced by `values[i]`.
Coordinates at(const Coordinates& coordinates, std::span<const Expr> values);
std::vector<int64_t> evaluate(const Shape& shape, const Sizes& sizes);

/// From `first`, and short of `end`.
std::vector<int> axis_range(int first, int end);

std::string to_string(const Shape& shape);
std::string to_string(const TensorType& type);

/// Joins vectors end to end.
template <typename T, typename... Rest>
std::vector<T> joined(std::vector<T> first, const Rest&... rest) {
  (first.insert(first.end(), rest.begin(), rest.end()), ...);
  return first;
}

/// The items from `begin` up to `end`.
template <typename T>
std::vector<T> part(const std::vector<T>& items, int begin, int end) {
  if (begin < 0 || begin > end || end > std::ssize(items)) fail("a tensor has too few axes");
  return {items.begin() + begin, items.begin() + end};
}

}  // namespace pumice
