#include "ops/aliases.h"

namespace pumice::ops {

Value write_through(Value base, const prim::View& window, Value update) {
  if (!window.inverse) fail("it writes through a view whose elements may overlap");
  const Value placed = view(update, base.shape(), {*window.inverse, window.source});
  if (window.inverse->valid == 1) return placed;
  return where(iota(*base.graph, base.shape(), window.inverse->valid, DType::Bool), placed, base);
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
  value = broadcast_to(cast(value, read(tensor).dtype()), read(tensor).shape());
  for (; entries_[tensor].parent != tensor; tensor = entries_[tensor].parent) {
    const Entry& entry = entries_[tensor];
    value =
        write_through(entries_[entry.parent].value, *entry.value.node().as<prim::View>(), value);
  }
  entries_[tensor].value = value;
  ++entries_[tensor].version;
}

}  // namespace pumice::ops
