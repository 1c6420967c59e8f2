// Reads and writes at positions that tensors give.
#include <algorithm>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

// What `x[i, :, j]` selects: its shape, and where in `x` each element of that lies.
struct Selection {
  Shape shape;
  IndirectMap positions;
  Values indices;
};

// NumPy's rule: the index tensors broadcast together, and their axes replace the indexed ones if
// those are adjacent, and otherwise come first.
Selection advanced_index(Value x, std::vector<std::optional<Value>> indices, bool wraps_negative) {
  if (std::ssize(indices) > x.rank()) fail("it has more indices than axes");
  indices.resize(x.rank());
  Shape common;
  std::vector<int> indexed;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const std::optional<Value>& index = indices[axis];
    if (!index) continue;
    common = broadcast_shapes(*x.graph, common, index->shape());
    indexed.push_back(axis);
  }
  if (indexed.empty()) fail("it needs at least one index tensor");
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int first = adjacent ? indexed.front() : 0;

  Selection selection{.positions = {.wraps_negative = wraps_negative}};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == first) selection.shape = joined(selection.shape, common);
    selection.positions.coordinates.emplace_back();
    if (indices[axis]) continue;
    selection.positions.coordinates.back() =
        Expr::index(static_cast<int>(selection.shape.size()), x.shape(axis));
    selection.shape.push_back(x.shape(axis));
  }
  const Shape trailing(selection.shape.size() - first - common.size(), 1);
  for (const std::optional<Value>& index : indices) {
    if (index) selection.indices.push_back(reshape(*index, joined(index->shape(), trailing)));
  }
  return selection;
}

Selection index_axis(Value x, int axis, Value index) {
  std::vector<std::optional<Value>> indices(axis);
  indices.emplace_back(index);
  return advanced_index(x, indices, false);
}

Selection index_list(const Call& call) {
  const auto* items = call["indices"].as<Bound::List>();
  if (!items) fail("its indices must be a list");
  std::vector<std::optional<Value>> indices;
  for (const Bound& item : *items) {
    indices.push_back(item.as<Value>() ? std::optional(*item.as<Value>()) : std::nullopt);
  }
  return advanced_index(call.tensor("self"), indices, true);
}

// `index` has the rank of `x`, and gives one coordinate of each element.
Selection index_elements(Value x, int axis, Value index) {
  if (index.rank() != x.rank()) fail("its index must have the rank of its input");
  const Coordinates own = axes_of(index.shape());
  Selection selection{index.shape(), {{own.begin(), own.end()}}, {index}};
  for (int i = 0; i < x.rank(); ++i) {
    if (i != axis)
      x.graph->require(less(index.shape(i), x.shape(i) + 1), "an index no larger than its input");
  }
  selection.positions.coordinates.at(axis).reset();
  return selection;
}

Value read(Value x, const Selection& selection) {
  return gather(x, selection.shape, selection.positions, selection.indices);
}

Value write(Value x, const Selection& selection, Value updates, std::optional<ReduceOp> combine) {
  return scatter(x, broadcast_to(updates, selection.shape), selection.positions, selection.indices,
                 combine);
}

Value as_vector(Value x) { return x.rank() == 0 ? unsqueeze(x, 0) : x; }

}  // namespace

void define_indexing(Table& table) {
  using C = const Call&;
  table.define("embedding", "weight indices padding_idx=-1 scale_grad_by_freq=False sparse=False",
               [](C call) {
                 const Value weight = call.tensor("weight");
                 return read(weight, index_axis(weight, 0, call.tensor("indices")));
               });
  table.define("index.Tensor _unsafe_index.Tensor", "self indices",
               [](C call) { return read(call.tensor("self"), index_list(call)); });
  table.define("index_select", "self dim index", [](C call) {
    const Value x = as_vector(call.tensor("self"));
    const Value result =
        read(x, index_axis(x, call.axis("dim", x.rank()), as_vector(call.tensor("index"))));
    return call.tensor("self").rank() == 0 ? reshape(result, {}) : result;
  });
  table.define("gather", "self dim index sparse_grad=False", [](C call) {
    const Value x = as_vector(call.tensor("self"));
    const Value index = call.tensor("index");
    if (index.type().size() == 0) return full(call.graph, index.shape(), {}, x.dtype());
    return reshape(read(x, index_elements(x, call.axis("dim", x.rank()), as_vector(index))),
                   index.shape());
  });

  table.define("index_put _unsafe_index_put", "self indices values accumulate=False", [](C call) {
    const Value x = call.tensor("self");
    return write(x, index_list(call), call.operand("values", x.dtype()),
                 call.flag("accumulate") ? std::optional(ReduceOp::Sum) : std::nullopt);
  });
  table.define("index_copy", "self dim index source", [](C call) {
    const Value x = as_vector(call.tensor("self"));
    const Selection rows =
        index_axis(x, call.axis("dim", x.rank()), as_vector(call.tensor("index")));
    return reshape(write(x, rows, call.tensor("source"), {}), call.tensor("self").shape());
  });
}

}  // namespace pumice::ops
