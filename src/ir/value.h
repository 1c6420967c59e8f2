// Free functions that add primitives to a graph, with shape inference. Lowerings and passes are
// written in these. Axes are never negative here, and dtypes are never promoted.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace pumice {

/// A node, together with the graph that it is in.
struct Value {
  Graph* graph = nullptr;
  NodeId id = kNoNode;

  const Node& node() const { return (*graph)[id]; }
  const TensorType& type() const { return node().type; }
  const Shape& shape() const { return type().shape; }
  /// Counts from the end when `axis` is negative.
  const Expr& shape(int axis) const;
  DType dtype() const { return type().dtype; }
  int rank() const { return type().rank(); }
  Value input(int position) const { return {graph, node().inputs.at(position)}; }
};

using Values = std::vector<Value>;

Value add_node(Primitive primitive, TensorType type, const Values& inputs);
/// Notes that two sizes must be equal. Fails now if they never can be.
void require_equal(Graph& graph, const Expr& a, const Expr& b, std::string_view what);
/// Refuses each call in which an element of `condition` is false, unless this is in a branch that
/// the call does not take. `failure` says what went wrong.
void assert_all(Value condition, std::string failure);

/// The value of `count`, an integer of rank 0, as a size that is known only during a call.
/// A call that takes it out of range is refused. `example` is its value at the example's sizes, if
/// those decide it.
Expr measure(Value count, int64_t least, int64_t most, std::optional<int64_t> example = {});
/// The same, for a count of things that may well be as high as `total`.
Expr measure_share(Value count, int64_t most, const Expr& total);

// Sources
Value constant(Graph& graph, const StoredArray& array);
Value full(Graph& graph, const Shape& shape, Number value, DType dtype);
Value full_like(Value x, Number value);
/// `value` is an expression of `axes_of(shape)`.
Value iota(Graph& graph, const Shape& shape, const Expr& value, DType dtype);

// Views
Value view(Value x, const Shape& shape, prim::View view);
/// A read-only view. `coordinates` are expressions of `axes_of(shape)`.
Value reindex(Value x, const Shape& shape, Coordinates coordinates, const Expr& valid = 1,
              Number fill = {});
Value reshape(Value x, const Shape& shape);
Value permute(Value x, const std::vector<int>& order);
Value transpose(Value x, int first, int second);
Value move_axis(Value x, int from, int to);
Value broadcast_to(Value x, const Shape& shape);
Value unsqueeze(Value x, int axis);
/// Drops `axes`, which must have size 1.
Value squeeze(Value x, const std::vector<int>& axes);
Value slice(Value x, int axis, const Expr& start, const Expr& length, const Expr& step = 1);
Value select(Value x, int axis, const Expr& position);
/// Negative amounts crop.
Value pad(Value x, int axis, const Expr& before, const Expr& after, Number fill = {});
/// A vector laid along `axis` of a tensor of rank `rank`, ready to broadcast.
Value along(Value vector, int axis, int rank);

struct Window {
  Shape size;
  Extents stride;
  Extents padding;
  Extents dilation;
  Shape positions;  // how many windows there are along each axis
};
/// [leading..., spatial...] to [leading..., positions..., size...].
Value windows(Value x, const Window& window, Number fill = {});

// Element by element, with broadcasting
/// Whether an axis of `size` is repeated to meet one of `other`. A size such as min(1, n) must then
/// be 1.
bool is_repeated(Graph& graph, const Expr& size, const Expr& other);
Shape broadcast_shapes(Graph& graph, const Shape& a, const Shape& b);
Value map(MapOp op, const Values& operands);
Value cast(Value x, DType dtype);
/// The same bits as `dtype`, which is as wide.
Value reinterpret(Value x, DType dtype);
/// A value of its own, stored in its own shape.
Value copy(Value x);
Value where(Value condition, Value a, Value b);

/// A value, or a number that takes the dtype of the value it is used with.
struct Operand {
  Operand(Value value) : value(value) {}
  Operand(double number) : number(number) {}
  Value value;
  double number = 0;
};
Value map(MapOp op, const Operand& a, const Operand& b);
inline Value map(MapOp op, Value x) { return map(op, Values{x}); }

inline Value operator+(const Operand& a, const Operand& b) { return map(MapOp::Add, a, b); }
inline Value operator-(const Operand& a, const Operand& b) { return map(MapOp::Sub, a, b); }
inline Value operator*(const Operand& a, const Operand& b) { return map(MapOp::Mul, a, b); }
inline Value operator/(const Operand& a, const Operand& b) { return map(MapOp::Div, a, b); }
inline Value operator&(const Operand& a, const Operand& b) { return map(MapOp::And, a, b); }
inline Value operator|(const Operand& a, const Operand& b) { return map(MapOp::Or, a, b); }
inline Value operator<(const Operand& a, const Operand& b) { return map(MapOp::Less, a, b); }
inline Value operator>(const Operand& a, const Operand& b) { return map(MapOp::Less, b, a); }
inline Value operator<=(const Operand& a, const Operand& b) { return map(MapOp::LessEqual, a, b); }
inline Value operator>=(const Operand& a, const Operand& b) { return map(MapOp::LessEqual, b, a); }
inline Value operator-(Value x) { return map(MapOp::Neg, x); }
inline Value operator~(Value x) { return map(MapOp::Not, x); }
inline Value equals(const Operand& a, const Operand& b) { return map(MapOp::Equal, a, b); }
inline Value minimum(const Operand& a, const Operand& b) { return map(MapOp::Min, a, b); }
inline Value maximum(const Operand& a, const Operand& b) { return map(MapOp::Max, a, b); }
inline Value exp(Value x) { return map(MapOp::Exp, x); }
inline Value log(Value x) { return map(MapOp::Log, x); }
inline Value sqrt(Value x) { return map(MapOp::Sqrt, x); }
inline Value rsqrt(Value x) { return map(MapOp::Rsqrt, x); }
inline Value abs(Value x) { return map(MapOp::Abs, x); }

// The rest
Value concat(const Values& parts, int axis);
/// Keeps `axes` with size 1.
Value reduce(ReduceOp op, Value x, std::vector<int> axes);
/// `indices` are broadcast to `shape`, of whose axes `source` is an expression.
Value gather(Value data, const Shape& shape, IndirectMap source, const Values& indices);
/// `indices` are broadcast to the shape of `updates`, of whose axes `target` is an expression.
Value scatter(Value base, Value updates, IndirectMap target, const Values& indices,
              std::optional<ReduceOp> combine = {});
Value scan(ReduceOp op, Value x, int axis);
/// Only the first `count` positions, if that is given.
Value argsort(Value x, int axis, bool descending, const std::optional<Expr>& count = {});
Value sort_rows(Value x, const prim::Sort& sort);
/// Along the last axis. The other axes must be equal.
Value search(Value sequences, Value values, bool right);
/// Broadcasts the batch axes.
Value matmul(Value a, Value b, prim::Matmul how = {});
Value grouped_matmul(Value rows, Value matrices, Value ends);

}  // namespace pumice
