// Pieces that several operator families are built from.
#pragma once

#include "ops/call.h"

namespace pumice::ops {

inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value tanh(Value x) { return map(MapOp::Tanh, x); }
inline Value is_nan(Value x) { return ~equals(x, x); }
inline Value clamp(Value x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}

/// These keep `axes` with size 1, and compute in the dtype of `x`.
inline Value sum(Value x, const std::vector<int>& axes) { return reduce(ReduceOp::Sum, x, axes); }
Value mean(Value x, const std::vector<int>& axes);
Value softmax(Value x, int axis);
/// The axes from `first` up to `end`.
std::vector<int> axis_range(int first, int end);

/// x W^T + bias over the last axis.
Value linear(Value x, Value weight, std::optional<Value> bias = {});

/// Fails with advice on exporting if `training` is set.
void refuse_training(bool training);

}  // namespace pumice::ops
