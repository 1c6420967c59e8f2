#pragma once

#include "ir/value.h"

namespace pumice::passes {

/// The float32 sum along `axis`, which it drops. Where that is short it is written out, so that
/// whichever kernel reads the sum can make it.
inline Value sum_of_shares(Value parts, int axis) {
  constexpr int64_t kMostWrittenOut = 12;
  const Expr count = parts.shape(axis);
  if (!count.is_constant() || count.offset() > kMostWrittenOut)
    return squeeze(reduce(ReduceOp::Sum, cast(parts, DType::Float32), {axis}), {axis});
  const auto share = [&](int64_t i) { return cast(select(parts, axis, i), DType::Float32); };
  Value total = share(0);
  for (int64_t i = 1; i < count.offset(); ++i) total = total + share(i);
  return total;
}

}  // namespace pumice::passes
