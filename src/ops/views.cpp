// Operators whose results share memory with their first argument.
#include <algorithm>
#include <numeric>

#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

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
  x.graph->require(within(start, x.shape(axis) - length + 1),
                   fmt::format("{} elements from {} to lie within a size of {}", to_string(length),
                               to_string(start), to_string(x.shape(axis))));
  return slice(x, axis, start, length);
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
  constexpr int64_t kMostParts = 1 << 16;
  const Expr count = max(ceil_div(x.shape(axis), length), 1);
  if (count.hint() > kMostParts) fail("it gives more than {} parts", kMostParts);
  require_equal(*x.graph, count, count.hint(), "the number of parts and the example's");
  Shape lengths(count.hint(), length);
  lengths.back() = x.shape(axis) - length * (count.hint() - 1);
  return split_into(x, axis, lengths);
}

// Addresses the memory of `self` as PyTorch laid it out, which must have no gaps.
Value as_strided(const Call& call) {
  const Value x = call.tensor("self");
  std::vector<int> order = axis_range(0, x.rank());
  if (const TracedTensor* traced = call["self"].traced;
      traced && traced->strides.size() == order.size()) {
    std::ranges::stable_sort(order, std::greater(),
                             [&](int axis) { return traced->strides[axis]; });
    const Shape dense = TensorType{x.dtype(), x.shape(), order}.strides();
    for (const int axis : order) {
      if (x.shape(axis).hint() > 1 && dense[axis].hint() != traced->strides[axis]) {
        fail("it reads memory around a tensor that has gaps or repeats");
      }
    }
  }
  const Shape shape = call.sizes("size");
  const Shape strides = call.sizes("stride");
  if (strides.size() != shape.size()) fail("it needs one stride for each size");
  Expr position = call.given("storage_offset") ? call.size("storage_offset") : 0;
  if (position != 0 && x.node().is<prim::View>()) fail("it offsets into the memory under a view");
  Expr last = position;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (strides[axis].min() < 0) fail("its strides must not be negative");
    position = position + Expr::index(axis, shape[axis]) * strides[axis];
    last = last + (shape[axis] - 1) * strides[axis];
  }
  if (product(shape) != 0)
    call.graph.require(less(last, x.type().size()), "to stay inside its input");
  const Value memory = permute(x, order);
  return reindex(memory, shape, unflatten(position, memory.shape()));
}

}  // namespace

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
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

  define("alias detach lift_fresh resolve_conj resolve_neg positive", "self", self);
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
    return split_every(x, axis, ceil_div(x.shape(axis), call.size("chunks")));
  });
  define("unbind.int", "self dim=0", [](C call) {
    const Value x = call.tensor("self");
    const int axis = call.axis("dim", x.rank());
    Values parts = x.shape(axis) == 0 ? Values() : split_every(x, axis, 1);
    for (Value& piece : parts) piece = squeeze(piece, {axis});
    return parts;
  });
}

}  // namespace pumice::ops
