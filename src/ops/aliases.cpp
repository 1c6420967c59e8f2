#include "ops/aliases.h"

#include <algorithm>
#include <ranges>

namespace pumice::ops {
namespace {

Value write_through(Value base, const prim::View& window, Value update) {
  const Value placed = view(update, base.shape(), {*window.inverse, window.source});
  if (window.inverse->valid == 1) return placed;
  return where(iota(*base.graph, base.shape(), window.inverse->valid, DType::Bool), placed, base);
}

// The axes from the shortest stride up, if each steps over all that those before it reach.
std::optional<std::vector<int>> nested_axes(const Shape& shape, const Shape& strides) {
  std::vector<int> order;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) order.push_back(axis);
  }
  std::ranges::stable_sort(order, {}, [&](int axis) { return strides[axis].hint(); });
  Expr reach = 1;
  for (const int axis : order) {
    if (!provably_nonnegative(strides[axis] - reach)) return std::nullopt;
    reach = reach + (shape[axis] - 1) * strides[axis];
  }
  return order;
}

// Whether no two elements of `window` lie at one place in `base`.
bool is_disjoint(Value base, Value window, const Coordinates& place) {
  Expr position = 0;
  for (int axis = 0; axis < base.rank(); ++axis)
    position = position * base.shape(axis) + place[axis];
  const Coordinates axes = axes_of(window.shape());
  const Expr start = position.at(Coordinates(axes.size()));
  Expr strided = start;
  Shape strides;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Coordinates step(axes.size());
    step[axis] = 1;
    strides.push_back(position.at(step) - start);
    strided = strided + axes[axis] * strides.back();
  }
  return strided == position && nested_axes(window.shape(), strides);
}

// Where in `base` each element of `window` lies, and whether each view between has an inverse.
std::pair<IndexMap, bool> place_in(Value base, Value window) {
  std::pair<IndexMap, bool> place{{axes_of(window.shape())}, true};
  for (; window.id != base.id; window = window.input(0)) {
    const prim::View& step = *window.node().as<prim::View>();
    place = {step.source.after(place.first), place.second && step.inverse};
  }
  return place;
}

IndirectMap as_target(const IndexMap& place) {
  return {{place.coordinates.begin(), place.coordinates.end()}};
}

// Where in `base` each element of `window` lies, if that is a small part of a large tensor. Writing
// only there beats making the whole anew, although that could be fused with its neighbours.
std::optional<IndirectMap> small_part_of(Value base, Value window) {
  constexpr int64_t kLargeTensor = 4096;
  constexpr int64_t kLeastSaving = 8;
  const int64_t size = base.type().size().hint();
  if (size < kLargeTensor || window.type().size().hint() * kLeastSaving > size ||
      !window.node().measures.empty())
    return std::nullopt;
  const auto [place, has_inverse] = place_in(base, window);
  return has_inverse && place.valid == 1 ? std::optional(as_target(place)) : std::nullopt;
}

}  // namespace

Value strided_view(Value memory, const Shape& shape, const Shape& strides, const Expr& offset) {
  const Coordinates axes = axes_of(shape);
  Expr position = offset;
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    position = position + axes[axis] * strides[axis];
  const auto order = nested_axes(shape, strides);
  if (!order) return reindex(memory, shape, {position});
  Expr rest = Expr::index(0, memory.shape(0)) - offset;
  IndexMap inverse{Coordinates(shape.size()), less(-1, rest)};
  for (const int axis : std::views::reverse(*order)) {
    inverse.coordinates[axis] = rest / strides[axis];
    inverse.valid = inverse.valid * less(rest, shape[axis] * strides[axis]);
    rest = rest % strides[axis];
  }
  inverse.valid = inverse.valid * less(rest, 1);
  return view(memory, shape, {{{position}}, inverse});
}

Value overwrite(Value base, Value window, Value update) {
  if (window.type().size() == 0) return base;
  update = broadcast_to(cast(update, base.dtype()), window.shape());
  if (const auto place = small_part_of(base, window)) return scatter(base, update, *place, {});
  if (const auto [place, has_inverse] = place_in(base, window); !has_inverse) {
    // Where elements may overlap, the order of the writes matters unless all are the same.
    const Graph& graph = *base.graph;
    const Node& source = graph[graph.base_of(update.id)];
    const bool is_uniform = (source.is<prim::Literal>() || source.type.size() == 1) &&
                            graph.view_of_base(update.id).valid == 1;
    if (place.valid != 1 || !(is_uniform || is_disjoint(base, window, place.coordinates)))
      fail("it writes different values through a view whose elements may overlap");
    return scatter(base, update, as_target(place), {});
  }
  for (; window.id != base.id; window = window.input(0))
    update = write_through(window.input(0), *window.node().as<prim::View>(), update);
  return update;
}

Value as_overwrite(Value selection) {
  const Graph& graph = *selection.graph;
  if (!selection.node().is(MapOp::Where)) return selection;
  const NodeId condition = selection.input(0).id;
  const Node& test = graph[graph.base_of(condition)];
  const Value chosen = selection.input(1);
  if (!test.is(MapOp::Equal) || graph[test.inputs[0]].type.dtype != DType::Int64 ||
      graph[graph.base_of(chosen.id)].is<prim::Literal>())
    return selection;
  const Node& positions = graph[graph.base_of(test.inputs[0])];
  const auto* number = graph[test.inputs[1]].as<prim::Literal>();
  const IndexMap place = graph.view_of_base(test.inputs[0]).after(graph.view_of_base(condition));
  if (!positions.is<prim::Iota>() || !number || place.valid != 1) return selection;
  const Coordinates axes = axes_of(selection.shape());
  const auto found =
      std::ranges::find(axes, positions.as<prim::Iota>()->value.at(place.coordinates));
  const int axis = static_cast<int>(found - axes.begin());
  const int64_t* position = std::get_if<int64_t>(&number->value);
  if (found == axes.end() || !position || *position < 0 || *position >= selection.shape(axis).min())
    return selection;
  const Value base = selection.input(2);
  const auto target = small_part_of(base, select(base, axis, *position));
  return target ? scatter(base, select(chosen, axis, *position), *target, {}) : selection;
}

Aliases::Handle Aliases::fresh(Value value) {
  const auto handle = static_cast<Handle>(entries_.size());
  entries_.push_back({handle, handle, value, 0});
  return handle;
}

Aliases::Handle Aliases::derive(Handle source, Value result) {
  const NodeId start = read(source).id;
  Values chain;
  for (Value step = result; step.id != start; step = step.input(0)) {
    if (step.id < start || !step.node().is<prim::View>()) return fresh(result);
    chain.push_back(step);
  }
  const Handle root = entries_[source].root;
  for (; !chain.empty(); chain.pop_back()) {
    entries_.push_back({root, source, chain.back(), entries_[root].version});
    source = static_cast<Handle>(entries_.size() - 1);
  }
  return source;
}

Aliases::Handle Aliases::derive(Handle source, Value result, Lens lens) {
  const Handle root = entries_[source].root;
  entries_.push_back({root, source, result, entries_[root].version, std::move(lens)});
  return static_cast<Handle>(entries_.size() - 1);
}

Value Aliases::read(Handle tensor) {
  const int version = entries_[entries_[tensor].root].version;
  std::vector<Handle> stale;
  for (Handle at = tensor; entries_[at].version != version; at = entries_[at].parent) {
    stale.push_back(at);
  }
  for (; !stale.empty(); stale.pop_back()) {
    Entry& entry = entries_[stale.back()];
    const Value source = entries_[entry.parent].value;
    entry.value = entry.lens ? entry.lens->forward(source)
                             : add_node(entry.value.node().primitive, entry.value.type(), {source});
    entry.version = version;
  }
  return entries_[tensor].value;
}

void Aliases::write(Handle tensor, Value value) {
  const Value window = read(tensor);
  while (tensor != entries_[tensor].root && !entries_[tensor].lens)
    tensor = entries_[tensor].parent;
  Entry& whole = entries_[tensor];
  value = overwrite(whole.value, window, value);
  if (whole.lens) return write(whole.parent, whole.lens->backward(value));
  whole.value = value;
  ++whole.version;
}

}  // namespace pumice::ops
