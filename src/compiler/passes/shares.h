#pragma once

#include "ir/value.h"

namespace pumice::passes {

/// The float32 sum of a product's shares along `axis`, in `shape`. Where they are few it is
/// written out, so that whichever kernel reads the sum can make it.
inline Value sum_of_shares(Value product, int axis, const Shape& shape) {
  constexpr int64_t kMostWrittenOut = 12;
  // As the product's epilogue, this gets the sums before any rounding. Shares that cancel would not
  // survive as halves.
  const Value parts = cast(product, DType::Float32);
  const Expr count = parts.shape(axis);
  if (!count.is_constant() || count.offset() > kMostWrittenOut)
    return reshape(reduce(ReduceOp::Sum, parts, {axis}), shape);
  const auto share = [&](int64_t i) { return reshape(select(parts, axis, i), shape); };
  Value total = share(0);
  for (int64_t i = 1; i < count.offset(); ++i) total = total + share(i);
  return total;
}

}  // namespace pumice::passes
