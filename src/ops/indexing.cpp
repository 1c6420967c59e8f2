// Reads and writes at positions that tensors give.
#include <algorithm>
#include <map>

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
  const Value x = call.tensor("self");
  for (const Bound& item : *items) {
    const auto* index = item.as<Value>();
    if (!index || (index->dtype() != DType::Bool && index->dtype() != DType::UInt8)) {
      indices.push_back(index ? std::optional(*index) : std::nullopt);
      continue;
    }
    if (index->rank() == 0) fail("a mask must have at least one axis");
    const int first = static_cast<int>(indices.size());
    for (const Value coordinate : nonzero_coordinates(*index)) {
      const int axis = static_cast<int>(indices.size());
      require_equal(call.graph, x.shape(axis), index->shape(axis - first),
                    "a mask and what it selects from");
      indices.emplace_back(coordinate);
    }
  }
  return advanced_index(x, indices, true);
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

// Where an op writes into `as_vector(self)`, and what it writes.
struct Writes {
  Selection selection;
  Value updates;
};

// As `scatter` takes them: one position for each element.
Writes element_writes(const Call& call) {
  const Value x = as_vector(call.tensor("self"));
  const Value index = as_vector(call.tensor("index"));
  Value updates = call.operand("source", x.dtype());
  if (index.type().size() == 0)
    return {{index.shape()}, full(call.graph, index.shape(), {}, x.dtype())};
  if (updates.rank() > 0) {
    of_rank(updates, index.rank(), "source");
    for (const int axis : all_axes(index)) {
      call.graph.require(less(index.shape(axis), updates.shape(axis) + 1),
                         "an index no larger than its source");
      updates = slice(updates, axis, 0, index.shape(axis));
    }
  }
  return {index_elements(x, call.axis("dim", x.rank()), index), updates};
}

// As `index_add` takes them: one position for each slice.
Writes slice_writes(const Call& call) {
  const Value x = as_vector(call.tensor("self"));
  Value updates = call.operand("source", x.dtype());
  if (call.given("alpha") && call.real("alpha") != 1)
    updates = updates * call.operand("alpha", x.dtype());
  return {index_axis(x, call.axis("dim", x.rank()), flattened(call.tensor("index"))), updates};
}

Value write(const Call& call, const Writes& writes, std::string_view reduction) {
  const Value self = call.tensor("self");
  const Selection& selection = writes.selection;
  if (reduction.empty())
    return reshape(write(as_vector(self), selection, writes.updates, {}), self.shape());

  static const std::map<std::string_view, ReduceOp> kReductions{
      {"sum", ReduceOp::Sum},      {"add", ReduceOp::Sum},          {"mean", ReduceOp::Sum},
      {"prod", ReduceOp::Product}, {"multiply", ReduceOp::Product}, {"amax", ReduceOp::Max},
      {"amin", ReduceOp::Min}};
  if (!kReductions.contains(reduction)) fail("its reduce must be sum, prod, mean, amax or amin");
  const ReduceOp op = kReductions.at(reduction);
  const DType dtype = is_half(self.dtype()) ? DType::Float32 : self.dtype();
  const auto number = [&](Number value) { return full(call.graph, {}, value, dtype); };
  const bool counts_self = !call.given("include_self") || call.flag("include_self");
  Value x = cast(as_vector(self), dtype);
  if (!counts_self) x = write(x, selection, number(identity_of(op, dtype)), {});
  x = write(x, selection, cast(writes.updates, dtype), op);
  if (reduction == "mean") {
    const Value count =
        maximum(write(full_like(x, counts_self ? 1.0 : 0.0), selection, number(1.0), op), 1);
    x = is_floating(dtype) ? x / count : floor_divide(x, count);
  }
  return reshape(cast(x, self.dtype()), self.shape());
}

// For each true element of a vector, how many come before it; 0 for the others.
Value rank_among_true(Value mask) {
  return where(mask, scan(ReduceOp::Sum, cast(mask, DType::Int32), 0) - 1, 0);
}

// Each true element of `mask` takes the next slice of `values` along `axis`.
Value spread_over(Value mask, Value values, int axis) {
  // With no true element, there may be no slice for the others to read.
  if (const Expr has_values = less(0, values.shape(axis)); has_values != 1) {
    assert_all(~mask | iota(*mask.graph, {}, has_values, DType::Bool),
               "its mask selects elements, and it has no values for them");
  }
  if (values.shape(axis) == 0) {
    Shape shape = values.shape();
    shape[axis] = mask.shape(0);
    return full(*mask.graph, shape, {}, values.dtype());
  }
  if (!values.shape(axis).is_constant()) values = pad(values, axis, 0, less(values.shape(axis), 1));
  return take(values, axis, rank_among_true(mask));
}

// `x[..., mask] = values` has no size that depends on data, as every element can choose.
Value put_where(Value x, int first, Value mask, Value values, bool accumulate) {
  const int end = first + mask.rank();
  if (end > x.rank()) fail("it has more indices than axes");
  mask = flattened(broadcast_to(cast(mask, DType::Bool), part(x.shape(), first, end)));
  const Value rows =
      reshape(x, joined(part(x.shape(), 0, first), mask.shape(), part(x.shape(), end, x.rank())));
  while (values.rank() > rows.rank()) values = squeeze(values, {0});
  while (values.rank() < rows.rank()) values = unsqueeze(values, 0);
  if (const Expr count = values.shape(first); count != 1) {
    const Value selected = sum(cast(mask, DType::Int32), {0});
    assert_all(equals(selected, size_like(selected, count)) |
                   iota(*x.graph, {}, equal(count, 1), DType::Bool),
               "it needs one value, or one for each element that its mask selects");
    // A dynamic count may be 1, and that one value then goes everywhere.
    if (count.min() <= 1 && count.max() >= 1) {
      const Expr length = count + equal(count, 1) * max(mask.shape(0) - 1, 0);
      values = remap_axis(values, first, length, [&](const Expr& i) { return min(i, count - 1); });
    }
    values = spread_over(mask, values, first);
  }
  return reshape(where(along(mask, first, rows.rank()), accumulate ? rows + values : values, rows),
                 x.shape());
}

Value index_put(const Call& call) {
  const Value x = call.tensor("self");
  Value values = call.operand("values", x.dtype());
  const auto* items = call["indices"].as<Bound::List>();
  const auto is_tensor = [](const Bound& item) { return item.as<Value>() != nullptr; };
  if (items && std::ranges::count_if(*items, is_tensor) == 1) {
    const auto only = std::ranges::find_if(*items, is_tensor);
    if (const Value mask = *only->as<Value>(); mask.dtype() <= DType::UInt8) {
      return put_where(x, static_cast<int>(only - items->begin()), mask, values,
                       call.flag("accumulate"));
    }
  }
  const Selection selection = index_list(call);
  while (values.rank() > std::ssize(selection.shape)) values = squeeze(values, {0});
  return write(x, selection, values,
               call.flag("accumulate") ? std::optional(ReduceOp::Sum) : std::nullopt);
}

// Positions are clamped first, since those that the mask excludes may be out of range.
Selection clamped_index_list(const Call& call) {
  const Value x = call.tensor("self");
  Selection selection = index_list(call);
  auto index = selection.indices.begin();
  for (const int axis : all_axes(x)) {
    if (selection.positions.coordinates[axis]) continue;
    *index = clamp(*index, size_like(*index, -x.shape(axis)), size_like(*index, x.shape(axis) - 1));
    ++index;
  }
  return selection;
}

Value masked_index(const Call& call) {
  const Value x = call.tensor("self");
  const Value fill = call.operand("fill", x.dtype());
  const Selection selection = clamped_index_list(call);
  if (x.type().size() == 0) return broadcast_to(fill, selection.shape);
  return where(call.operand("mask", DType::Bool), read(x, selection), fill);
}

Value take_along_dim(const Call& call) {
  const Value x = call.tensor("self");
  const Value index = call.tensor("indices");
  if (!call.given("dim")) return take(flattened(x), 0, flattened(index));
  const int axis = call.axis("dim", x.rank());
  const auto widened = [&](Value own, Value other) {
    Shape shape = of_rank(other, own.rank(), "indices").shape();
    shape.at(axis) = 1;
    return broadcast_to(own, broadcast_shapes(call.graph, own.shape(), shape));
  };
  const Value data = widened(as_vector(x), as_vector(index));
  Selection selection = index_elements(data, axis, widened(as_vector(index), as_vector(x)));
  selection.positions.wraps_negative = true;
  return x.rank() == 0 ? reshape(read(data, selection), {}) : read(data, selection);
}

// Each index goes to the last bag that starts at or before it.
// A negative padding_idx counts from the end in the public operator, and means none in the others.
Values embedding_bag(const Call& call, bool wraps_padding) {
  enum Mode : uint8_t { kSum, kMean, kMax };
  const Value weight = of_rank(call.tensor("weight"), 2, "weight");
  const Value indices = of_rank(call.tensor("indices"), 1, "indices");
  const Value offsets = of_rank(call.operand("offsets", DType::Int32), 1, "offsets");
  const Expr bags = offsets.shape(0) - (call.flag("include_last_offset") ? 1 : 0);
  const Expr count = indices.shape(0);
  const auto zeros = [&](const Shape& shape, DType dtype) {
    return full(call.graph, shape, {}, dtype);
  };
  const Value starts = zeros({count + 1}, DType::Int32);
  const Value marks =
      write(starts, index_axis(starts, 0, offsets), full_like(offsets, 1.0), ReduceOp::Sum);
  Value bag = slice(scan(ReduceOp::Sum, marks, 0), 0, 0, count) - 1;
  // One more bag takes what is padding, or lies past the last offset.
  const Value spare = size_like(bag, bags);
  if (call.given("padding_idx") && (wraps_padding || call.integer("padding_idx") >= 0)) {
    const Expr padding =
        call.size("padding_idx") + (call.integer("padding_idx") < 0 ? weight.shape(0) : 0);
    bag = where(equals(indices, size_like(indices, padding)), spare, bag);
  }
  bag = where(bag < 0, spare, minimum(bag, spare));

  Value rows = widen(take(weight, 0, indices));
  if (call.given("per_sample_weights"))
    rows = rows * along(call.operand("per_sample_weights", rows.dtype()), 0, 2);
  const auto combine = [&](ReduceOp op, Value updates) {
    const Value empty =
        full(call.graph, {bags + 1, updates.shape(1)}, identity_of(op, rows.dtype()), rows.dtype());
    return slice(write(empty, index_axis(empty, 0, bag), updates, op), 0, 0, bags);
  };
  const int64_t mode = call.integer("mode");
  const Value sizes = combine(ReduceOp::Sum, full(call.graph, {count, 1}, 1.0, rows.dtype()));
  Value result = combine(mode == kMax ? ReduceOp::Max : ReduceOp::Sum, rows);
  if (mode != kSum) result = where(equals(sizes, 0), 0, mode == kMean ? result / sizes : result);
  return {cast(result, weight.dtype())};
}

}  // namespace

Value take(Value x, int axis, Value index) { return read(x, index_axis(x, axis, index)); }

Value take_along(Value x, int axis, Value index) { return read(x, index_elements(x, axis, index)); }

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

  table.define("take", "self index", [](C call) {
    const Value x = flattened(call.tensor("self"));
    return read(x, advanced_index(x, {call.tensor("index")}, true));
  });
  table.define("_unsafe_masked_index", "self mask indices fill", masked_index);
  table.define("_unsafe_masked_index_put_accumulate", "self mask indices values", [](C call) {
    const Value x = call.tensor("self");
    if (x.type().size() == 0) return x;
    const Value values =
        where(call.operand("mask", DType::Bool), call.operand("values", x.dtype()), 0);
    return write(x, clamped_index_list(call), values, ReduceOp::Sum);
  });
  table.define("take_along_dim", "self indices dim=None", take_along_dim);
  constexpr std::string_view kBag =
      "weight indices offsets scale_grad_by_freq=False mode=0 sparse=False "
      "per_sample_weights=None include_last_offset=False padding_idx=None";
  table.define("embedding_bag embedding_bag.padding_idx", kBag,
               [](C call) { return embedding_bag(call, true); });
  table.define("_embedding_bag _embedding_bag_forward_only", kBag,
               [](C call) { return embedding_bag(call, false); });
  table.define("one_hot", "self num_classes=-1", [](C call) {
    const Expr classes = call.size("num_classes");
    if (classes.hint() < 0) fail("it needs num_classes, as otherwise its size depends on data");
    const Value own = call.operand("self", DType::Int64);
    assert_all((own >= 0) & (own < size_like(own, classes)),
               fmt::format("a class is out of range for {} classes", to_string(classes)));
    const Value all = count_up(call.graph, classes, DType::Int32);
    return cast(equals(unsqueeze(cast(own, DType::Int32), own.rank()), all), DType::Int64);
  });

  table.define("index_put _unsafe_index_put", "self indices values accumulate=False", index_put);
  table.define("put", "self index source accumulate=False", [](C call) {
    const Value x = flattened(call.tensor("self"));
    const Value result =
        write(x, advanced_index(x, {flattened(call.tensor("index"))}, true),
              flattened(call.tensor("source")),
              call.flag("accumulate") ? std::optional(ReduceOp::Sum) : std::nullopt);
    return reshape(result, call.tensor("self").shape());
  });
  table.define("masked_scatter", "self mask source", [](C call) {
    const Value x = call.tensor("self");
    const Shape shape = broadcast_shapes(call.graph, x.shape(), call.tensor("mask").shape());
    const Value mask = broadcast_to(call.operand("mask", DType::Bool), shape);
    const Value values =
        spread_over(flattened(mask), flattened(call.operand("source", x.dtype())), 0);
    return where(mask, reshape(values, shape), x);
  });

  table.define("index_copy", "self dim index source",
               [](C call) { return write(call, slice_writes(call), ""); });
  table.define("index_fill.int_Scalar index_fill.int_Tensor", "self dim index source", [](C call) {
    Writes writes = slice_writes(call);
    writes.selection.positions.wraps_negative = true;
    return write(call, writes, "");
  });
  table.define("index_add", "self dim index source alpha=1",
               [](C call) { return write(call, slice_writes(call), "sum"); });
  table.define("index_reduce", "self dim index source reduce include_self=True",
               [](C call) { return write(call, slice_writes(call), call.text("reduce")); });
  table.define("scatter_add", "self dim index source",
               [](C call) { return write(call, element_writes(call), "sum"); });
  table.define("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
               "self dim index source reduce='' include_self=True",
               [](C call) { return write(call, element_writes(call), call.text("reduce")); });
}

}  // namespace pumice::ops
