#include "ops/aliases.h"

#include <algorithm>

namespace pumice::ops {
namespace {

Value write_through(Value base, const prim::View& window, Value update) {
  if (!window.inverse) fail("it writes through a view whose elements may overlap");
  const Value placed = view(update, base.shape(), {*window.inverse, window.source});
  if (window.inverse->valid == 1) return placed;
  return where(iota(*base.graph, base.shape(), window.inverse->valid, DType::Bool), placed, base);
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
  IndexMap place{axes_of(window.shape())};
  for (; window.id != base.id; window = window.input(0)) {
    const prim::View& step = *window.node().as<prim::View>();
    if (!step.inverse) return std::nullopt;
    place = step.source.after(place);
  }
  if (place.valid != 1) return std::nullopt;
  return IndirectMap{{place.coordinates.begin(), place.coordinates.end()}};
}

}  // namespace

Value overwrite(Value base, Value window, Value update) {
  if (window.type().size() == 0) return base;
  update = broadcast_to(cast(update, base.dtype()), window.shape());
  if (const auto place = small_part_of(base, window)) return scatter(base, update, *place, {});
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

Value Aliases::read(Handle tensor) {
  const int version = entries_[entries_[tensor].root].version;
  std::vector<Handle> stale;
  for (Handle at = tensor; entries_[at].version != version; at = entries_[at].parent) {
    stale.push_back(at);
  }
  for (; !stale.empty(); stale.pop_back()) {
    Entry& entry = entries_[stale.back()];
    entry.value =
        add_node(entry.value.node().primitive, entry.value.type(), {entries_[entry.parent].value});
    entry.version = version;
  }
  return entries_[tensor].value;
}

void Aliases::write(Handle tensor, Value value) {
  const Value window = read(tensor);
  Entry& root = entries_[entries_[tensor].root];
  root.value = overwrite(root.value, window, value);
  ++root.version;
}

}  // namespace pumice::ops
