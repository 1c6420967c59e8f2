// Operators that move the elements of one tensor into a new one.
#include <algorithm>

#include "ops/aliases.h"
#include "ops/functions.h"
#include "ops/table.h"

namespace pumice::ops {
namespace {

Value repeat(const Call& call) {
  Value x = call.tensor("self");
  Shape counts = call.sizes("repeats");
  while (x.rank() < std::ssize(counts)) x = unsqueeze(x, 0);
  counts.insert(counts.begin(), x.rank() - counts.size(), 1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr length = x.shape(axis);
    if (counts[axis] == 1) continue;
    x = remap_axis(x, axis, length * counts[axis], [&](const Expr& i) { return i % length; });
  }
  return x;
}

Value roll(const Call& call) {
  const Value self = call.tensor("self");
  const bool whole = call.integers("dims").empty() || self.rank() == 0;
  Value x = whole ? flattened(self) : self;
  const std::vector<int> axes = whole ? std::vector{0} : call.axes("dims", x.rank());
  const Shape shifts = call.sizes("shifts");
  if (shifts.size() != axes.size()) fail("it needs one shift for each axis");
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr length = x.shape(axes[i]);
    x = remap_axis(x, axes[i], length,
                   [&](const Expr& at) { return (at + -shifts[i] % length) % length; });
  }
  return reshape(x, self.shape());
}

// Moves the first element of each axis to its middle, or back.
Value centre(const Call& call, bool back) {
  Value x = call.tensor("self");
  for (const int axis : reduced_axes(call, x.rank())) {
    const Expr length = x.shape(axis);
    x = remap_axis(x, axis, length,
                   [&](const Expr& i) { return (i + (length + (back ? 0 : 1)) / 2) % length; });
  }
  return x;
}

Value rotate(const Call& call) {
  const Value x = call.tensor("self");
  const std::vector<int> axes =
      call.given("dims") ? call.axes("dims", x.rank()) : std::vector{0, 1};
  if (axes.size() != 2 || x.rank() < 2) fail("it needs two axes");
  switch (call.integer("k") & 3) {
    case 1: return transpose(flip(x, axes[1]), axes[0], axes[1]);
    case 2: return flip(flip(x, axes[0]), axes[1]);
    case 3: return transpose(flip(x, axes[0]), axes[0], axes[1]);
    default: return x;
  }
}

// Splits the last three axes into `split`, puts those in `order`, and merges them into `merged`.
Value shuffle(Value x, const Shape& split, const std::vector<int>& order, const Shape& merged) {
  const int leading = x.rank() - 3;
  const Shape batch = part(x.shape(), 0, leading);
  std::vector<int> axes = axis_range(0, leading);
  for (const int axis : order) axes.push_back(leading + axis);
  return reshape(permute(reshape(x, joined(batch, split)), axes), joined(batch, merged));
}

Value pixel_shuffle(const Call& call) {
  const Value x = call.tensor("self");
  const Expr r = call.size("factor");
  const Expr channels = x.shape(-3) / (r * r);
  return shuffle(x, {channels, r, r, x.shape(-2), x.shape(-1)}, {0, 3, 1, 4, 2},
                 {channels, x.shape(-2) * r, x.shape(-1) * r});
}

Value pixel_unshuffle(const Call& call) {
  const Value x = call.tensor("self");
  const Expr r = call.size("factor");
  const Expr height = x.shape(-2) / r;
  const Expr width = x.shape(-1) / r;
  return shuffle(x, {x.shape(-3), height, r, width, r}, {0, 2, 4, 1, 3},
                 {x.shape(-3) * r * r, height, width});
}

Value channel_shuffle(const Call& call) {
  const Value x = call.tensor("self");
  const Expr groups = call.size("groups");
  const Expr channels = x.shape(1);
  const Shape split =
      joined(Shape{x.shape(0), groups, channels / groups}, part(x.shape(), 2, x.rank()));
  return reshape(transpose(reshape(x, split), 1, 2), x.shape());
}

Value triangle(const Call& call, bool upper) {
  const Value x = call.tensor("self");
  const Shape plane{x.shape(-2), x.shape(-1)};
  const Expr offset = min(max(call.size("diagonal"), -plane[0]), plane[1]);
  const Expr above = Expr::index(1, plane[1]) - Expr::index(0, plane[0]) - offset;
  return where(iota(call.graph, plane, upper ? less(-1, above) : less(above, 1), DType::Bool), x,
               0);
}

Value embed_diagonal(Value x, int64_t offset, int64_t dim1, int64_t dim2) {
  const int first = wrap_axis(dim1, x.rank() + 1);
  const int second = wrap_axis(dim2, x.rank() + 1);
  const Expr side = x.shape(-1) + max(offset, -Expr(offset));
  Shape shape = part(x.shape(), 0, x.rank() - 1);
  if (first == second) fail("its two axes must differ");
  for (const int axis : {std::min(first, second), std::max(first, second)}) {
    shape.insert(shape.begin() + axis, side);
  }
  const Value zeros = full(*x.graph, shape, {}, x.dtype());
  return overwrite(zeros, diagonal(zeros, offset, first, second), x);
}

// `name`_scatter writes where the view `name` shows. `schema` lists that view's arguments.
void define_view_scatter(Table& table, std::string_view name, const std::string& view,
                         std::string_view schema) {
  table.define(name, fmt::format("self src {}", schema), [=](const Call& call) {
    std::vector<Bound> arguments;
    for (const Parameter& parameter : Table::instance().find("aten." + view)->parameters) {
      arguments.push_back(call[parameter.name]);
    }
    return overwrite(call.tensor("self"), invoke(call.graph, view, arguments)[0],
                     call.tensor("src"));
  });
}

}  // namespace

Value remap_axis(Value x, int axis, const Expr& length,
                 const std::function<Expr(const Expr&)>& source) {
  Shape shape = x.shape();
  shape.at(axis) = length;
  Coordinates coordinates = axes_of(shape);
  coordinates[axis] = source(coordinates[axis]);
  return reindex(x, shape, coordinates);
}

Value flip(Value x, int axis) {
  const Expr length = x.shape(axis);
  return remap_axis(x, axis, length, [&](const Expr& i) { return length - 1 - i; });
}

void define_rearrangement(Table& table) {
  using C = const Call&;
  table.define("repeat tile", "self repeats", repeat);
  table.define("flip", "self dims", [](C call) {
    Value x = call.tensor("self");
    for (const int axis : call.axes("dims", x.rank())) x = flip(x, axis);
    return x;
  });
  table.define("flipud", "self", [](C call) { return flip(call.tensor("self"), 0); });
  table.define("fliplr", "self", [](C call) { return flip(call.tensor("self"), 1); });
  table.define("roll", "self shifts dims=[]", roll);
  table.define("fft_fftshift", "self dim=None", [](C call) { return centre(call, false); });
  table.define("fft_ifftshift", "self dim=None", [](C call) { return centre(call, true); });
  table.define("rot90", "self k=1 dims=None", rotate);
  table.define("pixel_shuffle", "self factor", pixel_shuffle);
  table.define("pixel_unshuffle", "self factor", pixel_unshuffle);
  table.define("channel_shuffle native_channel_shuffle", "self groups", channel_shuffle);

  table.define("tril", "self diagonal=0", [](C call) { return triangle(call, false); });
  table.define("triu", "self diagonal=0", [](C call) { return triangle(call, true); });
  table.define("diag_embed", "self offset=0 dim1=-2 dim2=-1", [](C call) {
    return embed_diagonal(call.tensor("self"), call.integer("offset"), call.integer("dim1"),
                          call.integer("dim2"));
  });
  table.define("diagflat", "self offset=0", [](C call) {
    return embed_diagonal(flattened(call.tensor("self")), call.integer("offset"), 0, 1);
  });
  table.define("diag", "self diagonal=0", [](C call) {
    const Value x = call.tensor("self");
    const int64_t offset = call.integer("diagonal");
    return x.rank() == 1 ? embed_diagonal(x, offset, 0, 1) : diagonal(x, offset, 0, 1);
  });
  table.define("fill_diagonal", "self fill_value wrap=False", [](C call) {
    const Value x = of_rank(call.tensor("self"), 2, "input");
    if (call.flag("wrap")) fail("its wrap must be False");
    return overwrite(x, diagonal(x, 0, 0, 1), call.operand("fill_value", x.dtype()));
  });

  define_view_scatter(table, "slice_scatter", "slice.Tensor", "dim=0 start=None end=None step=1");
  define_view_scatter(table, "select_scatter", "select.int", "dim index");
  define_view_scatter(table, "diagonal_scatter", "diagonal.default", "offset=0 dim1=0 dim2=1");
}

}  // namespace pumice::ops
