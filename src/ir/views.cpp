#include <algorithm>
#include <numeric>

#include "ir/value.h"

namespace pumice {
namespace {

// Row-major positions agree wherever the sizes so far agree, so each such run of axes is reshaped
// by itself. That keeps untouched axes plain without relying on the simplifier.
Coordinates reshaped_coordinates(const Shape& from, const Shape& to) {
  const Coordinates axes = axes_of(to);
  const int from_rank = static_cast<int>(from.size());
  const int to_rank = static_cast<int>(to.size());
  Coordinates coordinates;
  for (int i = 0, j = 0; i < from_rank;) {
    int from_end = i + 1;
    int to_end = j;
    while (from_end < from_rank || to_end < to_rank) {
      const Expr from_size = product(part(from, i, from_end));
      const Expr to_size = product(part(to, j, to_end));
      if (from_size == to_size && from_end < from_rank) break;
      const bool grow_to =
          from_end == from_rank || (to_end < to_rank && to_size.hint() < from_size.hint());
      ++(grow_to ? to_end : from_end);
    }
    const Expr position = flatten(part(axes, j, to_end), part(to, j, to_end));
    coordinates = joined(coordinates, unflatten(position, part(from, i, from_end)));
    i = from_end;
    j = to_end;
  }
  return coordinates;
}

std::vector<int> identity_order(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace

Value view(Value x, const Shape& shape, prim::View view) {
  if (shape == x.shape() && view.source == IndexMap{axes_of(shape)}) return x;
  view.fill = convert(view.fill, x.dtype());
  return add_node(std::move(view), {x.dtype(), shape}, {x});
}

Value reindex(Value x, const Shape& shape, Coordinates coordinates, const Expr& valid,
              Number fill) {
  return view(x, shape, {.source = {std::move(coordinates), valid}, .fill = fill});
}

Value reshape(Value x, const Shape& shape) {
  if (shape == x.shape()) return x;
  if (!x.graph->may_agree(product(shape), x.type().size())) {
    fail("cannot reshape {} to {}", to_string(x.shape()), to_string(shape));
  }
  require_equal(*x.graph, product(shape), x.type().size(), "the sizes before and after a reshape");
  return view(x, shape,
              {.source = {reshaped_coordinates(x.shape(), shape)},
               .inverse = IndexMap{reshaped_coordinates(shape, x.shape())}});
}

Value permute(Value x, const std::vector<int>& order) {
  if (!std::ranges::is_permutation(order, identity_order(x.rank()))) {
    fail("{} is not an order of the {} axes", order, x.rank());
  }
  const Coordinates input_axes = axes_of(x.shape());
  Shape shape;
  Coordinates source(x.rank());
  Coordinates inverse;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(x.shape(order[axis]));
    source[order[axis]] = Expr::index(axis, shape.back());
    inverse.push_back(input_axes[order[axis]]);
  }
  return view(x, shape, {.source = {source}, .inverse = IndexMap{inverse}});
}

Value transpose(Value x, int first, int second) {
  if (first == second) return x;
  std::vector<int> order = identity_order(x.rank());
  std::swap(order.at(first), order.at(second));
  return permute(x, order);
}

Value move_axis(Value x, int from, int to) {
  std::vector<int> order = identity_order(x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Value broadcast_to(Value x, const Shape& shape) {
  if (shape == x.shape()) return x;
  const int added = static_cast<int>(shape.size()) - x.rank();
  if (added < 0) fail("cannot broadcast {} to {}", to_string(x.shape()), to_string(shape));
  const Coordinates axes = axes_of(shape);
  Coordinates source;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool repeats = is_repeated(*x.graph, x.shape(axis), shape[added + axis]);
    if (!repeats) require_equal(*x.graph, x.shape(axis), shape[added + axis], "broadcast sizes");
    source.push_back(repeats ? 0 : axes[added + axis]);
  }
  if (product(shape) == x.type().size() && x.type().size() != 0) return reshape(x, shape);
  return reindex(x, shape, source);
}

Value unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value squeeze(Value x, const std::vector<int>& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(x.shape(axis));
  }
  return reshape(x, shape);
}

Value slice(Value x, int axis, const Expr& start, const Expr& length, const Expr& step) {
  Shape shape = x.shape();
  shape.at(axis) = length;
  IndexMap source{axes_of(shape)};
  source.coordinates[axis] = source.coordinates[axis] * step + start;
  IndexMap inverse{axes_of(x.shape())};
  const Expr distance = inverse.coordinates[axis] - start;
  inverse.coordinates[axis] = distance / step;
  inverse.valid = within(distance, length * step) * less(distance % step, 1);
  return view(x, shape, {source, inverse});
}

Value select(Value x, int axis, const Expr& position) {
  return squeeze(slice(x, axis, position, 1), {axis});
}

Value pad(Value x, int axis, const Expr& before, const Expr& after, Number fill) {
  Shape shape = x.shape();
  shape.at(axis) = shape.at(axis) + before + after;
  IndexMap source{axes_of(shape)};
  source.coordinates[axis] = source.coordinates[axis] - before;
  source.valid = within(source.coordinates[axis], x.shape(axis));
  IndexMap inverse{axes_of(x.shape())};
  inverse.coordinates[axis] = inverse.coordinates[axis] + before;
  inverse.valid = within(inverse.coordinates[axis], shape[axis]);
  return view(x, shape, {source, inverse, fill});
}

Value along(Value vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = vector.type().size();
  return reshape(vector, shape);
}

Value windows(Value x, const Window& window, Number fill) {
  const int spatial = static_cast<int>(window.size.size());
  const int leading = x.rank() - spatial;
  const Shape shape = joined(part(x.shape(), 0, leading), window.positions, window.size);
  const Coordinates axes = axes_of(shape);
  Coordinates source = part(axes, 0, leading);
  for (int i = 0; i < spatial; ++i) {
    const Expr reach = (window.positions[i] - 1) * window.stride[i] +
                       (window.size[i] - 1) * window.dilation[i] + 1;
    const Expr after = max(reach - window.padding[i] - x.shape(leading + i), 0);
    x = pad(x, leading + i, window.padding[i], after, fill);
    source.push_back(axes[leading + i] * window.stride[i] +
                     axes[leading + spatial + i] * window.dilation[i]);
  }
  return reindex(x, shape, source);
}

}  // namespace pumice
