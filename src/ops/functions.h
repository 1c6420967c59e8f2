// Pieces that several operator families are built from.
#pragma once

#include <limits>

#include "ops/call.h"

namespace pumice::ops {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value tanh(Value x) { return map(MapOp::Tanh, x); }
inline Value sin(Value x) { return map(MapOp::Sin, x); }
inline Value cos(Value x) { return map(MapOp::Cos, x); }
inline Value atan2(const Operand& y, const Operand& x) { return map(MapOp::Atan2, y, x); }
inline Value log1p(Value x) { return map(MapOp::Log1p, x); }
inline Value expm1(Value x) { return map(MapOp::Expm1, x); }
inline Value floor(Value x) { return map(MapOp::Floor, x); }
inline Value ceil(Value x) { return -floor(-x); }
inline Value is_nan(Value x) { return ~equals(x, x); }
inline Value is_infinite(Value x) { return equals(abs(widen(x)), kInfinity); }
inline Value clamp(Value x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}
inline Value where(Value condition, Value a, double b) {
  return where(condition, a, full_like(a, b));
}
inline Value where(Value condition, double a, Value b) {
  return where(condition, full_like(b, a), b);
}
inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
Value power(Value x, Value exponent);
inline Value power(Value x, double exponent) {
  return power(x, full(*x.graph, {}, exponent, x.dtype()));
}
/// Rounds towards minus infinity. It does not check for a divisor of zero.
Value floor_divide(Value a, Value b);
/// The magnitude of `x` with the sign of `sign`.
Value copy_sign(Value x, Value sign);
Value log_add_exp(Value a, Value b);
Value hypot(Value a, Value b);
Value sinh(Value x);
Value asinh(Value x);
Value cosh(Value x);
Value lgamma(Value x);
/// The highest power comes first.
Value polynomial(Value x, const std::vector<double>& coefficients);
/// x log y, and 0 where x is 0.
Value x_log_y(Value x, Value y);

/// These keep `axes` with size 1, and compute in the dtype of `x`.
inline Value sum(Value x, const std::vector<int>& axes) { return reduce(ReduceOp::Sum, x, axes); }
Value mean(Value x, const std::vector<int>& axes);
Value vector_norm(Value x, const std::vector<int>& axes, double order);
/// The int64 position of the first extreme along `axis`. NaN counts as one.
Value position_of_extreme(ReduceOp op, Value x, int axis);
Value softmax(Value x, int axis);
Value log_softmax(Value x, int axis);

/// The axes from `first` up to `end`.
inline std::vector<int> all_axes(Value x) { return axis_range(0, x.rank()); }
/// The axes that a reduction's `dim` names. None, or an empty list, means every axis.
std::vector<int> reduced_axes(const Call& call, int rank);
/// Drops `axes` from the result of a reduction, unless the call has `keepdim` set.
inline Value drop_reduced(const Call& call, Value result, const std::vector<int>& axes) {
  return call.flag("keepdim") ? result : squeeze(result, axes);
}

/// Scales that are chosen during a call are float64 in name only. Reading such a tensor from before
/// its cast gives the same values, and keeps both its maker and its reader on the GPU.
inline Value before_widening(Value x) {
  const bool is_widened = x.dtype() == DType::Float64 && x.node().is(MapOp::Cast) &&
                          !x.node().is_constant && is_floating(x.input(0).dtype());
  return is_widened ? widen(x.input(0)) : x;
}

inline Value flattened(Value x) { return reshape(x, {x.type().size()}); }
/// A tensor of rank 0 becomes a vector of one element.
inline Value as_vector(Value x) { return x.rank() == 0 ? unsqueeze(x, 0) : x; }
/// Each element's own position along `axis`.
inline Value positions_along(Value x, int axis, DType dtype) {
  return iota(*x.graph, x.shape(), Expr::index(axis, x.shape(axis)), dtype);
}
/// 0, 1, ... up to `length`.
inline Value count_up(Graph& graph, const Expr& length, DType dtype) {
  return iota(graph, {length}, Expr::index(0, length), dtype);
}
/// A size as a tensor of rank 0, in the dtype of `like`.
inline Value size_like(Value like, const Expr& size) {
  return iota(*like.graph, {}, size, like.dtype());
}
/// A view in which `axis` has `length`, and `source` says where each position along it reads.
Value remap_axis(Value x, int axis, const Expr& length,
                 const std::function<Expr(const Expr&)>& source);
Value flip(Value x, int axis);
/// Windows of `size` along `axis`, each `step` after the last. Their elements are a new last axis.
Value unfolded(Value x, int axis, const Expr& size, const Expr& step);
/// The reverse, which adds the windows up where they overlap. `axis` gets `length`.
Value overlap_add(Value windows, int axis, const Expr& step, const Expr& length);
inline Value transposed(Value matrices) {
  return transpose(matrices, matrices.rank() - 2, matrices.rank() - 1);
}
/// For each matrix of `shape`: where the column is at least `offset` past the row.
inline Value from_diagonal_up(Graph& graph, const Shape& shape, int64_t offset = 0) {
  const Coordinates at = axes_of(shape);
  return iota(graph, shape, less(at.end()[-2] + offset - 1, at.back()), DType::Bool);
}
inline Value identity_like(Value matrices) {
  const Coordinates at = axes_of(matrices.shape());
  return iota(*matrices.graph, matrices.shape(), equal(at.end()[-2], at.back()), matrices.dtype());
}

Value diagonal(Value x, int64_t offset, int first, int second);
/// `axis` is replaced by the axes of `index`.
Value take(Value x, int axis, Value index);
/// `index` has the rank of `x`, and gives each element's position along `axis`.
Value take_along(Value x, int axis, Value index);

/// x W^T + bias over the last axis.
Value linear(Value x, Value weight, std::optional<Value> bias = {});
/// PyTorch's `matmul`, which takes vectors too.
Value general_matmul(Value a, Value b);

inline std::optional<Value> optional_tensor(const Call& call, std::string_view name) {
  return call.given(name) ? std::optional(call.tensor(name)) : std::nullopt;
}
/// Fails unless `x` has `rank`.
Value of_rank(Value x, int rank, std::string_view name);
/// The row-major positions of the elements of `mask` that are not zero, as int64.
Value set_positions(Value mask);
/// For each axis of `mask`, the coordinates of its elements that are not zero.
Values nonzero_coordinates(Value mask);

/// Refuses each call whose sizes make `condition` 0. Unlike `Graph::require`, this spares a branch
/// that is not taken, so the lowering must be safe to compute either way.
inline void assert_sizes(Graph& graph, const Expr& condition, std::string failure) {
  assert_all(iota(graph, {}, condition, DType::Bool), std::move(failure));
}
/// Refuses each call in which one of `axes` is empty, for an op that has no result then.
void assert_not_empty(Value x, const std::vector<int>& axes);
/// `x`, for an op that needs `count` elements along `axis`. A call with fewer is refused.
Value with_at_least(Value x, int axis, const Expr& count, std::string failure);

/// Fails with advice on exporting if `training` is set.
void refuse_training(bool training);

}  // namespace pumice::ops
