// Operators whose results share memory with their first argument.
#include <algorithm>
#include <numeric>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

constexpr int64_t kMostParts = 1 << 16;

// Fills in the one size that may be -1.
Shape infer_size(Shape shape, const Expr& total) {
  const auto unknown = std::ranges::find(shape, Expr(-1));
  if (unknown != shape.end()) {
    *unknown = 1;
    *unknown = total / product(shape);
  }
  return shape;
}

Value replace_axes(Value x, int first, int end, const Shape& sizes) {
  return reshape(x, joined(part(x.shape(), 0, first), sizes, part(x.shape(), end, x.rank())));
}

Value reshape_to_size(const Call& call) {
  const Value x = call.tensor("self");
  return reshape(x, infer_size(call.sizes("size"), x.type().size()));
}

Value expand(const Call& call) {
  const Value x = call.tensor("self");
  Shape shape = call.sizes("size");
  const int rank = static_cast<int>(shape.size());
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == -1) shape[axis] = x.shape(axis - rank);
  }
  return broadcast_to(x, shape);
}

Value squeeze_ones(const Call& call) {
  const Value x = call.tensor("self");
  std::vector<int> axes = call.given("dim") ? call.axes("dim", x.rank()) : axis_range(0, x.rank());
  // The rank of the result was fixed at export, so the same sizes must be 1 in every call.
  for (const int axis : axes) {
    const Expr is_one = equal(x.shape(axis), 1);
    if (is_one.hint() != 0) {
      call.graph.require(is_one, fmt::format("a size of 1 to squeeze in dimension {}", axis));
    } else {
      assert_sizes(call.graph, 1 - is_one,
                   fmt::format("dimension {} is 1, so the result would have fewer dimensions than "
                               "at export. Squeeze only dimensions that are always 1",
                               axis));
    }
  }
  std::erase_if(axes, [&](int axis) { return x.shape(axis).hint() != 1; });
  return squeeze(x, axes);
}

// Negative positions count from the end.
Expr from_start(const Expr& position, const Expr& length) {
  return position + less(position, 0) * length;
}

Value slice_between(const Call& call) {
  const Value x = call.tensor("self");
  const int axis = call.axis("dim", x.rank());
  const Expr& length = x.shape(axis);
  const auto bound = [&](std::string_view name, const Expr& if_none) {
    if (!call.given(name)) return if_none;
    const Expr position = call.size(name);
    if (position.max() <= -length.max()) return Expr(0);
    return position.min() >= length.max() ? length
                                          : min(max(from_start(position, length), 0), length);
  };
  const Expr start = bound("start", 0);
  const Expr step = call.size("step");
  if (step.min() <= 0) fail("its step must be positive");
  return slice(x, axis, start, ceil_div(max(bound("end", length) - start, 0), step), step);
}

Value checked_slice(Value x, int axis, const Expr& start, const Expr& length) {
  const Expr fits = within(start, x.shape(axis) - length + 1);
  const std::string need =
      fmt::format("{} elements from {} to lie within a size of {}", to_string(length),
                  to_string(start), to_string(x.shape(axis)));
  if (fits == 1 || x.graph->current_predicate == kNoNode) {
    x.graph->require(fits, need);
    return slice(x, axis, start, length);
  }
  // A branch that is not taken may look outside its tensor, and finds zeros there.
  assert_sizes(*x.graph, fits, "it needs " + need);
  return pad(x, axis, -start, start + length - x.shape(axis));
}

Values split_into(Value x, int axis, const Shape& lengths) {
  Values parts;
  Expr start = 0;
  for (const Expr& length : lengths) {
    parts.push_back(checked_slice(x, axis, start, length));
    start = start + length;
  }
  return parts;
}

// The graph has one result for each part, so their number stays that of the example.
Values split_every(Value x, int axis, const Expr& length) {
  const Expr count = max(ceil_div(x.shape(axis), length), 1);
  if (count.hint() > kMostParts) fail("it gives more than {} parts", kMostParts);
  require_equal(*x.graph, count, count.hint(), "the number of parts and the example's");
  Shape lengths(count.hint(), length);
  lengths.back() = x.shape(axis) - length * (count.hint() - 1);
  return split_into(x, axis, lengths);
}

// Cuts at the given positions, or into a number of parts of nearly one length.
Values tensor_split(const Call& call, int64_t dim) {
  const Value x = call.tensor("self");
  const int axis = wrap_axis(dim, x.rank());
  const Expr& length = x.shape(axis);
  Shape cuts;
  if (call["cuts"].as<Bound::List>()) {
    cuts = call.sizes("cuts");
    for (Expr& cut : cuts) cut = min(max(from_start(cut, length), 0), length);
  } else {
    const int64_t count = call.integer("cuts");
    if (count < 1 || count > kMostParts) fail("it must give from 1 to {} parts", kMostParts);
    for (int64_t i = 1; i < count; ++i) cuts.push_back(length / count * i + min(length % count, i));
  }
  cuts.push_back(length);
  Values parts;
  Expr start = 0;
  for (const Expr& end : cuts) {
    parts.push_back(slice(x, axis, start, max(end - start, 0)));
    start = end;
  }
  return parts;
}

Value move_axes(const Call& call) {
  const Value x = call.tensor("self");
  const std::vector<int> from = call.axes("source", x.rank());
  const std::vector<int> to = call.axes("destination", x.rank());
  if (from.size() != to.size()) fail("it needs one destination for each source");
  std::vector<int> order(x.rank(), -1);
  for (size_t i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (const int axis : all_axes(x)) {
    const auto vacant = std::ranges::find(order, -1);
    if (std::ranges::count(from, axis) == 0 && vacant != order.end()) *vacant = axis;
  }
  return permute(x, order);
}

Value unfold(const Call& call) {
  const Value x = as_vector(call.tensor("self"));
  const int axis = call.axis("dimension", x.rank());
  const Expr size = call.size("size");
  const Expr step = call.size("step");
  call.graph.require(within(size, x.shape(axis) + 1) * less(0, step),
                     "a window that fits, and a positive step");
  if (call.tensor("self").rank() == 0) return slice(x, 0, 0, size);
  return unfolded(x, axis, size, step);
}

// The axes of `self` from outermost to innermost as PyTorch laid it out, which must have no gaps.
std::vector<int> memory_order(const Call& call) {
  const Value x = call.tensor("self");
  std::vector<int> order = all_axes(x);
  const TracedTensor* traced = call["self"].traced;
  if (!traced || traced->strides.size() != order.size()) return order;
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return traced->strides[axis]; });
  const Shape dense = TensorType{x.dtype(), x.shape(), order}.strides();
  for (const int axis : order) {
    if (dense[axis].hint() == traced->strides[axis]) continue;
    if (x.shape(axis).hint() > 1)
      fail("it depends on the memory around a tensor that has gaps or repeats");
    call.graph.require(less(x.shape(axis), 2), "a tensor with no gaps in memory");
  }
  // A slice that happens to be whole in the example would have gaps at other sizes.
  const Expr whole = call.graph[call.graph.base_of(x.id)].type.size();
  if (x.rank() > 1 && whole.hint() == x.type().size().hint())
    call.graph.require(equal(whole, x.type().size()), "a tensor with no gaps in memory");
  return order;
}

Shape strides_of(const Call& call) {
  const Value x = call.tensor("self");
  return TensorType{x.dtype(), x.shape(), memory_order(call)}.strides();
}

// Whether `x` may begin after the start of the memory that it is a view of.
bool may_be_offset(Value x) {
  const IndexMap map = x.graph->view_of_base(x.id);
  const Coordinates first = at(map.coordinates, Coordinates(x.rank()));
  return std::ranges::any_of(first, [](const Expr& position) { return position != 0; });
}

// What PyTorch would leave uninitialised is zero.
Value resize(const Call& call) {
  const Shape shape = call.sizes("size");
  const Value x = call.tensor("self");
  const Expr added = product(shape) - x.type().size();
  if (added.max() > 0 && x.node().is<prim::View>()) fail("it grows into the memory under a view");
  if (call.given("memory_format") && call.integer("memory_format") != 1)
    fail("its memory format must be contiguous");
  if (x.type().size() == 0) return full(call.graph, shape, {}, x.dtype());
  return reshape(pad(flattened(permute(x, memory_order(call))), 0, 0, added), shape);
}

Value as_strided(const Call& call) {
  const Value x = call.tensor("self");
  const std::vector<int> order = memory_order(call);
  const Shape shape = call.sizes("size");
  const Shape strides = call.sizes("stride");
  if (strides.size() != shape.size()) fail("it needs one stride for each size");
  const Expr first = call.given("storage_offset") ? call.size("storage_offset") : 0;
  if (call.given("storage_offset") && may_be_offset(x))
    fail("it offsets into the memory under a view");
  Expr last = first;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (strides[axis].min() < 0) fail("its strides must not be negative");
    last = last + (shape[axis] - 1) * strides[axis];
  }
  if (product(shape) != 0)
    call.graph.require(less(-1, first) * less(last, x.type().size()), "to stay inside its input");
  return strided_view(flattened(permute(x, order)), shape, strides, first);
}

}  // namespace

Value of_rank(Value x, int rank, std::string_view name) {
  if (x.rank() != rank) fail("its {} must have rank {}", name, rank);
  return x;
}

Value unfolded(Value x, int axis, const Expr& size, const Expr& step) {
  Shape shape = joined(x.shape(), Shape{size});
  shape[axis] = (x.shape(axis) - size) / step + 1;
  Coordinates source = axes_of(shape);
  source[axis] = source[axis] * step + source.back();
  source.pop_back();
  if (!provably_nonnegative(step - size) && shape[axis] != 1) return reindex(x, shape, source);
  const Expr own = Expr::index(axis, x.shape(axis));
  const Expr period = max(step, size);
  IndexMap inverse{joined(axes_of(x.shape()), Coordinates{own % period}),
                   less(own, shape[axis] * period) * less(own % period, size)};
  inverse.coordinates[axis] = own / period;
  return view(x, shape, {{source}, inverse});
}

// Each element looks for the windows that hold it, so no two threads add to one place.
Value overlap_add(Value windows, int axis, const Expr& step, const Expr& length) {
  const int last = windows.rank() - 1;
  Shape shape = windows.shape();
  shape[axis] = length;
  shape[last] = ceil_div(windows.shape(last), step);
  const Coordinates at = axes_of(shape);
  Coordinates source = at;
  source[axis] = at[axis] / step - at[last];
  source[last] = at[axis] % step + at[last] * step;
  const Expr valid =
      within(source[axis], windows.shape(axis)) * less(source[last], windows.shape(last));
  return squeeze(sum(reindex(windows, shape, source, valid), {last}), {last});
}

Value diagonal(Value x, int64_t offset, int first, int second) {
  if (first == second) fail("its two axes must differ");
  const Expr top = max(-Expr(offset), 0);
  const Expr left = max(offset, 0);
  const Expr length = max(min(x.shape(first) - top, x.shape(second) - left), 0);
  const Coordinates own = axes_of(x.shape());
  const Expr step = own[first] - top;
  Shape shape;
  Coordinates source(x.rank());
  IndexMap inverse{{}, equal(step, own[second] - left) * less(-1, step)};
  for (const int axis : all_axes(x)) {
    if (axis == first || axis == second) continue;
    source[axis] = Expr::index(static_cast<int>(shape.size()), x.shape(axis));
    shape.push_back(x.shape(axis));
    inverse.coordinates.push_back(own[axis]);
  }
  source[first] = Expr::index(x.rank() - 2, length) + top;
  source[second] = Expr::index(x.rank() - 2, length) + left;
  shape.push_back(length);
  inverse.coordinates.push_back(step);
  return view(x, shape, {{source}, inverse});
}

void define_views(Table& table) {
  using C = const Call&;
  const auto define = [&](std::string_view overloads, std::string_view schema,
                          const Lowering& lower) {
    table.define(overloads, schema, lower, Aliasing::Always);
  };
  const auto self = [](C call) { return call.tensor("self"); };
  const auto reshape_as = [](C call) {
    return reshape(call.tensor("self"), call.tensor("other").shape());
  };

  define("alias detach lift_fresh resolve_conj resolve_neg positive conj _conj conj_physical real",
         "self", self);
  table.define("contiguous", "self memory_format=None", self, Aliasing::IfStridesAllow);
  define("view _unsafe_view", "self size", reshape_to_size);
  define("view_as", "self other", reshape_as);
  table.define("reshape", "self size", reshape_to_size, Aliasing::IfStridesAllow);
  table.define("reshape_as", "self other", reshape_as, Aliasing::IfStridesAllow);
  table.define(
      "flatten.using_ints ravel", "self start_dim=0 end_dim=-1",
      [](C call) {
        const Value x = call.tensor("self");
        if (x.rank() == 0) return unsqueeze(x, 0);
        const int first = call.axis("start_dim", x.rank());
        const int end = call.axis("end_dim", x.rank()) + 1;
        if (first >= end) fail("its start_dim is after its end_dim");
        return replace_axes(x, first, end, {product(part(x.shape(), first, end))});
      },
      Aliasing::IfStridesAllow);
  define("unflatten.int", "self dim sizes", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    return replace_axes(x, axis, axis + 1, infer_size(call.sizes("sizes"), x.shape(axis)));
  });
  define("squeeze squeeze.dim squeeze.dims", "self dim=None", squeeze_ones);
  define("unsqueeze", "self dim", [](C call) {
    const Value x = call.tensor("self");
    return unsqueeze(x, call.axis("dim", x.rank() + 1));
  });

  define("permute", "self dims", [](C call) {
    const Value x = call.tensor("self");
    return permute(x, call.axes("dims", x.rank()));
  });
  define("transpose.int swapaxes swapdims t", "self dim0=0 dim1=-1", [](C call) {
    const Value x = call.tensor("self");
    return transpose(x, call.axis("dim0", x.rank()), call.axis("dim1", x.rank()));
  });
  define("mT mH adjoint matrix_H", "self", [](C call) {
    const Value x = call.tensor("self");
    return x.rank() < 2 ? x : transpose(x, x.rank() - 2, x.rank() - 1);
  });
  define("numpy_T", "self", [](C call) {
    const std::vector<int> axes = all_axes(call.tensor("self"));
    return permute(call.tensor("self"), {axes.rbegin(), axes.rend()});
  });
  define("movedim.int movedim.intlist moveaxis.int moveaxis.intlist", "self source destination",
         move_axes);
  define("expand broadcast_to", "self size implicit=False", expand);
  define("expand_as", "self other",
         [](C call) { return broadcast_to(call.tensor("self"), call.tensor("other").shape()); });

  define("slice.Tensor", "self dim=0 start=None end=None step=1", slice_between);
  define("narrow", "self dim start length", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    return checked_slice(x, axis, from_start(call.size("start"), x.shape(axis)),
                         call.size("length"));
  });
  define("select.int", "self dim index", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    return squeeze(checked_slice(x, axis, from_start(call.size("index"), x.shape(axis)), 1),
                   {axis});
  });
  define("as_strided", "self size stride storage_offset=None", as_strided);
  define("unfold", "self dimension size step", unfold);
  // What a write through `unfold` becomes once it is made functional.
  table.define("unfold_backward", "self input_sizes dim size step", [](C call) {
    const Shape shape = call.sizes("input_sizes");
    const Value windows = call.tensor("self");
    if (shape.empty()) return reshape(windows, shape);
    const int axis = call.axis("dim", static_cast<int>(shape.size()));
    return cast(overlap_add(is_half(windows.dtype()) ? widen(windows) : windows, axis,
                            call.size("step"), shape[axis]),
                windows.dtype());
  });
  table.define("as_strided_scatter", "self src size stride storage_offset=None", [](C call) {
    return overwrite(call.tensor("self"), as_strided(call), call.tensor("src"));
  });
  table.define(":prims.copy_strided.default", "self stride", self);
  define("resize", "self size memory_format=None", resize);
  const auto diagonal_of = [](C call) {
    const Value x = call.tensor("self");
    return diagonal(x, call.integer("offset"), call.axis("dim1", x.rank()),
                    call.axis("dim2", x.rank()));
  };
  define("diagonal", "self offset=0 dim1=0 dim2=1", diagonal_of);
  define("linalg_diagonal", "self offset=0 dim1=-2 dim2=-1", diagonal_of);

  table.define("sym_stride.int", "self dim", [](C call) {
    const int axis = call.axis("dim", call.tensor("self").rank());
    return Scalar{DType::Int64, strides_of(call).at(axis)};
  });
  table.define("sym_storage_offset", "self", [](C call) {
    if (may_be_offset(call.tensor("self"))) fail("it asks for the offset of a view");
    return Scalar{DType::Int64, 0};
  });
  table.define("sym_is_contiguous", "self memory_format=1", [](C call) {
    if (call.integer("memory_format") != 1) fail("its memory format must be contiguous");
    std::vector<int> order = memory_order(call);
    std::erase_if(order, [&](int axis) { return call.tensor("self").shape(axis) == 1; });
    return Scalar{DType::Bool, std::ranges::is_sorted(order) ? 1 : 0};
  });

  define("split.Tensor unsafe_split.Tensor", "self split_size dim=0", [](C call) {
    const Value x = call.tensor("self");
    return split_every(x, call.axis("dim", x.rank()), call.size("split_size"));
  });
  define("split_with_sizes split.sizes", "self split_sizes dim=0", [](C call) {
    const Value x = call.tensor("self");
    return split_into(x, call.axis("dim", x.rank()), call.sizes("split_sizes"));
  });
  define("chunk unsafe_chunk", "self chunks dim=0", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    if (x.shape(axis) == 0)
      return Values(std::clamp<int64_t>(call.integer("chunks"), 0, kMostParts), x);
    return split_every(x, axis, ceil_div(x.shape(axis), call.size("chunks")));
  });
  define("unbind.int", "self dim=0", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    Values parts = x.shape(axis) == 0 ? Values() : split_every(x, axis, 1);
    for (Value& piece : parts) piece = squeeze(piece, {axis});
    return parts;
  });
  define("tensor_split.sections tensor_split.indices", "self cuts dim=0",
         [](C call) { return tensor_split(call, call.integer("dim")); });
  define("tensor_split.tensor_indices_or_sections", "self cuts dim=0", [](C call) {
    const Value cuts = call.tensor("cuts");
    if (cuts.rank() != 1 || !cuts.shape(0).is_constant() || cuts.shape(0).offset() > kMostParts)
      fail("a tensor of cuts must be a vector of fixed length");
    Bound::List sizes;
    for (int64_t i = 0; i < cuts.shape(0).offset(); ++i)
      sizes.push_back({Scalar{DType::Int64, measure_integer(select(cuts, 0, i))}});
    return tensor_split(call.changed([&](std::string_view name, const Bound& given) {
      return name == "cuts" ? Bound{sizes} : given;
    }),
                        call.integer("dim"));
  });
  define("vsplit.int vsplit.array", "self cuts", [](C call) { return tensor_split(call, 0); });
  define("hsplit.int hsplit.array", "self cuts",
         [](C call) { return tensor_split(call, call.tensor("self").rank() > 1 ? 1 : 0); });
  define("dsplit.int dsplit.array", "self cuts", [](C call) { return tensor_split(call, 2); });

  table.define_copies(
      "as_strided diagonal expand narrow permute select.int slice.Tensor split.Tensor "
      "split_with_sizes squeeze squeeze.dim squeeze.dims t transpose.int unbind.int "
      "unfold unsqueeze view");
}

}  // namespace pumice::ops
