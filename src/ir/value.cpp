#include "ir/value.h"

#include <algorithm>

namespace pumice {
namespace {

Values with_indices(Values inputs, const Values& indices, const Shape& shape) {
  for (Value index : indices) {
    if (index.dtype() != DType::Int64 && index.dtype() != DType::Int32) {
      fail("indices must be int64 or int32, not {}", name_of(index.dtype()));
    }
    // A branch that is not taken is computed all the same, and must not report a bad index.
    if (const NodeId taken = index.graph->current_predicate; taken != kNoNode) {
      index = where({index.graph, taken}, index, full_like(index, {}));
    }
    inputs.push_back(broadcast_to(index, shape));
  }
  return inputs;
}

// The integer that every element of `x` has, where the sizes alone decide it.
std::optional<Expr> in_sizes(Value x, int depth = 0) {
  constexpr int kDeepest = 8;
  const Node& node = x.node();
  if (is_floating(x.dtype()) || depth > kDeepest) return std::nullopt;
  if (const auto* literal = node.as<prim::Literal>()) {
    const int64_t number = std::get<int64_t>(literal->value);
    constexpr int64_t kLargest = int64_t{1} << 60;  // so that differences do not overflow
    return number > -kLargest && number < kLargest ? std::optional<Expr>(number) : std::nullopt;
  }
  if (const auto* iota = node.as<prim::Iota>(); iota && iota->value.indices() == 0) {
    const Expr& value = iota->value;
    if (x.dtype() == DType::Bool) return 1 - equal(value, 0);
    const bool fits =
        Number(value.min()) >= lowest(x.dtype()) && Number(value.max()) <= highest(x.dtype());
    return fits ? std::optional(value) : std::nullopt;
  }
  if (const auto* view = node.as<prim::View>(); view && view->source.valid == 1)
    return in_sizes(x.input(0), depth + 1);
  if (!node.is<prim::Map>() || x.dtype() != DType::Bool) return std::nullopt;
  Shape operands;
  for (const NodeId input : node.inputs) {
    const std::optional<Expr> operand = in_sizes({x.graph, input}, depth + 1);
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  switch (node.as<prim::Map>()->op) {
    case MapOp::Cast: return 1 - equal(operands[0], 0);
    case MapOp::Not: return 1 - operands[0];
    case MapOp::And: return operands[0] * operands[1];
    case MapOp::Or: return max(operands[0], operands[1]);
    case MapOp::Equal: return equal(operands[0], operands[1]);
    default: return std::nullopt;
  }
}

// In a branch that is not taken every index is 0, so an axis that is indexed needs an element.
Value with_room_for_indices(Value x, const IndirectMap& map, const Shape& index_shape) {
  Graph& graph = *x.graph;
  if (graph.current_predicate == kNoNode) return x;
  for (int axis = 0; axis < std::min<int>(x.rank(), std::ssize(map.coordinates)); ++axis) {
    const Expr is_empty = less(x.shape(axis), 1);
    if (map.coordinates[axis] || is_empty == 0) continue;
    assert_all(iota(graph, index_shape, 1 - is_empty, DType::Bool),
               "an index is out of range for a size of 0");
    x = pad(x, axis, 0, is_empty);
  }
  return x;
}

}  // namespace

const Expr& Value::shape(int axis) const {
  if (axis < -rank() || axis >= rank()) fail("{} has no axis {}", to_string(type()), axis);
  return shape()[axis < 0 ? axis + rank() : axis];
}

Value add_node(Primitive primitive, TensorType type, const Values& inputs) {
  std::vector<NodeId> ids;
  for (const Value input : inputs) ids.push_back(input.id);
  Graph* graph = inputs.at(0).graph;
  return {graph, graph->add(std::move(primitive), std::move(type), std::move(ids))};
}

void assert_all(Value condition, std::string failure) {
  Graph& graph = *condition.graph;
  const Expr count = condition.type().size();
  const std::optional<Expr> everywhere = in_sizes(condition);
  Value holds =
      everywhere
          ? iota(graph, {}, max(1 - equal(*everywhere, 0), less(count, 1)), DType::Bool)
          : reshape(reduce(ReduceOp::Min, reshape(cast(condition, DType::Bool), {count}), {0}), {});
  if (in_sizes(holds) == 1) return;
  if (graph.current_predicate != kNoNode) holds = holds | ~Value{&graph, graph.current_predicate};
  // Sizes are checked on the host, with no kernel. What never holds still refuses only the calls.
  if (const std::optional<Expr> known = in_sizes(holds); known && *known != 0)
    return graph.require(*known, fmt::format("sizes that pass a check ({})", failure));
  graph.assertions.push_back({holds.id, graph.current_origin.ops, std::move(failure)});
}

void require_equal(Graph& graph, const Expr& a, const Expr& b, std::string_view what) {
  if (a == b) return;
  const std::string description =
      fmt::format("{} to agree ({} and {})", what, to_string(a), to_string(b));
  graph.require(graph.may_agree(a, b) ? equal(a, b) : 0, description);
}

Expr measure(Value count, int64_t least, int64_t most, std::optional<int64_t> example) {
  // Neither 0 nor 1, which lowerings would take for special.
  constexpr int64_t kAssumed = 2;
  Graph& graph = *count.graph;
  const int symbol = graph.first_measured_symbol + static_cast<int>(graph.measured.size());
  // A branch that is not taken is computed all the same, with sizes that do no harm.
  if (graph.current_predicate != kNoNode) {
    count = where({&graph, graph.current_predicate}, count,
                  full_like(count, std::clamp<int64_t>(0, least, most)));
  }
  // The host reads all of what a view is of.
  const Node& base = graph[graph.base_of(count.id)];
  if ((base.computes() || base.is<prim::State>()) && base.type.size() != 1) count = copy(count);
  const NodeId id = graph.add(prim::Map{MapOp::Cast}, {DType::Int64}, {count.id});
  graph[id].origin = {};
  graph.measured.push_back(id);
  const int64_t hint = std::clamp(example.value_or(kAssumed), least, most);
  graph.measured_sizes.push_back({least, most, hint, hint});
  return Expr::symbol(symbol, least, most, hint);
}

Expr measure_share(Value count, int64_t most, const Expr& total) {
  // Work that follows may grow with its square, so memory starts small and grows as calls need.
  constexpr int64_t kLikely = 256;
  Graph& graph = *count.graph;
  const Expr large = total.substitute([&](const Atom& symbol) {
    const int position = symbol.id - graph.first_measured_symbol;
    return std::optional<Expr>(position < 0 ? symbol.hint : graph.measured_sizes[position].large);
  });
  Expr size = measure(count, 0, std::max<int64_t>(most, 2));
  MeasuredSize& known = graph.measured_sizes.back();
  known.large = std::clamp(large.offset(), known.likely, known.most);
  known.likely = std::min(known.large, kLikely);
  return size;
}

Value constant(Graph& graph, const StoredArray& array) {
  const Shape shape(array.shape.begin(), array.shape.end());
  return {&graph, graph.add(prim::Constant{array}, as_real(TensorType{array.dtype, shape}), {})};
}

Value full(Graph& graph, const Shape& shape, Number value, DType dtype) {
  return {&graph, graph.add(prim::Literal{convert(value, dtype)}, {dtype, shape}, {})};
}

Value full_like(Value x, Number value) { return full(*x.graph, x.shape(), value, x.dtype()); }

Value iota(Graph& graph, const Shape& shape, const Expr& value, DType dtype) {
  if (value.is_constant()) return full(graph, shape, value.offset(), dtype);
  return {&graph, graph.add(prim::Iota{value}, {dtype, shape}, {})};
}

bool is_repeated(Graph& graph, const Expr& size, const Expr& other) {
  if (size == 1) return true;
  if (size.hint() != 1 || graph.may_agree(size, other)) return false;
  require_equal(graph, size, 1, "broadcast sizes");
  return true;
}

Shape broadcast_shapes(Graph& graph, const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(graph, b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    Expr& size = shape[a.size() - b.size() + i];
    if (is_repeated(graph, b[i], size)) continue;
    const bool repeats = is_repeated(graph, size, b[i]);
    if (!repeats) require_equal(graph, size, b[i], "broadcast sizes");
    if (repeats || b[i].complexity() < size.complexity()) size = b[i];
  }
  return shape;
}

Value map(MapOp op, const Values& operands) {
  Graph& graph = *operands.at(0).graph;
  Shape shape;
  for (const Value operand : operands) shape = broadcast_shapes(graph, shape, operand.shape());
  Values inputs;
  for (const Value operand : operands) {
    const auto* literal = operand.node().as<prim::Literal>();
    inputs.push_back(literal && operand.shape() != shape
                         ? full(graph, shape, literal->value, operand.dtype())
                         : broadcast_to(operand, shape));
  }
  const bool compares = op == MapOp::Equal || op == MapOp::Less || op == MapOp::LessEqual;
  return add_node(prim::Map{op}, {compares ? DType::Bool : operands.back().dtype(), shape}, inputs);
}

Value map(MapOp op, const Operand& a, const Operand& b) {
  const Value like = a.value.graph ? a.value : b.value;
  const auto value_of = [&](const Operand& operand) {
    return operand.value.graph ? operand.value : full_like(like, operand.number);
  };
  return map(op, Values{value_of(a), value_of(b)});
}

Value cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const auto* literal = x.node().as<prim::Literal>();
  if (literal && !is_half(dtype) && !is_half(x.dtype())) {
    return full(*x.graph, x.shape(), literal->value, dtype);
  }
  return add_node(prim::Map{MapOp::Cast}, {dtype, x.shape()}, {x});
}

Value reinterpret(Value x, DType dtype) {
  if (!is_floating(x.dtype()) && !is_floating(dtype)) return cast(x, dtype);
  if (x.dtype() == dtype) return x;
  if (x.node().is(MapOp::Reinterpret)) return reinterpret(x.input(0), dtype);
  return add_node(prim::Map{MapOp::Reinterpret}, {dtype, x.shape()}, {x});
}

Value copy(Value x) { return add_node(prim::Map{MapOp::Cast}, {x.dtype(), x.shape()}, {x}); }

Value where(Value condition, Value a, Value b) { return map(MapOp::Where, {condition, a, b}); }

Value concat(const Values& parts, int axis) {
  // Wide concatenations become trees, so that no kernel has to bind every part.
  constexpr int kWidest = 8;
  if (parts.size() == 1) return parts[0];
  if (const int count = static_cast<int>(parts.size()); count > kWidest) {
    Values groups;
    for (int first = 0; first < count; first += kWidest) {
      groups.push_back(concat(part(parts, first, std::min(first + kWidest, count)), axis));
    }
    return concat(groups, axis);
  }
  Shape shape = parts.at(0).shape();
  shape.at(axis) = 0;
  for (const Value piece : parts) {
    if (piece.rank() != parts[0].rank()) fail("the tensors to join differ in rank");
    for (int i = 0; i < piece.rank(); ++i) {
      if (i != axis) require_equal(*piece.graph, shape[i], piece.shape(i), "the sizes not joined");
    }
    shape[axis] = shape[axis] + piece.shape(axis);
  }
  return add_node(prim::Concat{axis}, {parts[0].dtype(), shape}, parts);
}

Value reduce(ReduceOp op, Value x, std::vector<int> axes) {
  std::erase_if(axes, [&](int axis) { return x.shape(axis) == 1; });
  if (axes.empty()) return x;
  std::ranges::sort(axes);
  Shape shape = x.shape();
  for (const int axis : axes) shape[axis] = 1;
  if (x.type().size() == 0) return full(*x.graph, shape, identity_of(op, x.dtype()), x.dtype());
  return add_node(prim::Reduce{op, axes}, {x.dtype(), shape}, {x});
}

Value gather(Value data, const Shape& shape, IndirectMap source, const Values& indices) {
  data = with_room_for_indices(data, source, shape);
  return add_node(prim::Gather{std::move(source)}, {data.dtype(), shape},
                  with_indices({data}, indices, shape));
}

Value scatter(Value base, Value updates, IndirectMap target, const Values& indices,
              std::optional<ReduceOp> combine) {
  if (base.dtype() != updates.dtype()) fail("a tensor and its updates must have one dtype");
  if (updates.type().size() == 0) return base;
  return add_node(prim::Scatter{std::move(target), combine}, {base.dtype(), base.shape()},
                  with_indices({base, updates}, indices, updates.shape()));
}

Value scan(ReduceOp op, Value x, int axis) {
  if (x.rank() == 0 || x.shape(axis).max() <= 1) return x;
  x = move_axis(x, axis, x.rank() - 1);
  return move_axis(add_node(prim::Scan{op}, {x.dtype(), x.shape()}, {x}), x.rank() - 1, axis);
}

Value argsort(Value x, int axis, bool descending, const std::optional<Expr>& count) {
  if (x.rank() == 0) return full(*x.graph, {}, {}, DType::Int64);
  const int last = x.rank() - 1;
  x = move_axis(x, axis, last);
  prim::Sort sort{descending};
  if (count && count->max() < x.shape(last).max()) sort.kept = std::max<int64_t>(count->max(), 1);
  const Value order =
      x.shape(last).max() <= 1 ? full(*x.graph, x.shape(), {}, DType::Int64) : sort_rows(x, sort);
  return move_axis(count ? slice(order, last, 0, *count) : order, last, axis);
}

Value sort_rows(Value x, const prim::Sort& sort) {
  Shape shape = x.shape();
  shape.back() = sort.result_length(shape.back());
  return add_node(sort, {DType::Int64, shape}, {x});
}

Value search(Value sequences, Value values, bool right) {
  if (sequences.rank() != values.rank()) fail("its sequences and values differ in rank");
  for (int axis = 0; axis + 1 < values.rank(); ++axis) {
    require_equal(*values.graph, sequences.shape(axis), values.shape(axis),
                  "the leading sizes of sequences and values");
  }
  if (sequences.shape(-1) == 0) return full(*values.graph, values.shape(), {}, DType::Int64);
  return add_node(prim::Search{right}, {DType::Int64, values.shape()}, {sequences, values});
}

Value matmul(Value a, Value b, prim::Matmul how) {
  Graph& graph = *a.graph;
  if (a.dtype() != b.dtype()) fail("the operands of a matrix product must have one dtype");
  require_equal(graph, a.shape(-1), b.shape(-2), "the inner sizes of a matrix product");
  const Shape batch =
      broadcast_shapes(graph, part(a.shape(), 0, a.rank() - 2), part(b.shape(), 0, b.rank() - 2));
  const Shape shape = joined(batch, Shape{a.shape(-2), b.shape(-1)});
  const DType dtype = how.widens ? DType::Int32 : a.dtype();
  if (a.shape(-1) == 0 || product(shape) == 0) return full(graph, shape, {}, dtype);
  a = broadcast_to(a, joined(batch, Shape{a.shape(-2), a.shape(-1)}));
  b = broadcast_to(b, joined(batch, Shape{b.shape(-2), b.shape(-1)}));
  return add_node(how, {dtype, shape}, {a, b});
}

Value grouped_matmul(Value rows, Value matrices, Value ends) {
  Graph& graph = *rows.graph;
  require_equal(graph, rows.shape(1), matrices.shape(1), "the inner sizes of a matrix product");
  require_equal(graph, matrices.shape(0), ends.shape(0), "the numbers of matrices and of groups");
  const Shape shape{rows.shape(0), matrices.shape(2)};
  if (matrices.type().size() == 0) return full(graph, shape, {}, rows.dtype());
  return add_node(prim::GroupedMatmul{}, {rows.dtype(), shape}, {rows, matrices, ends});
}

}  // namespace pumice
