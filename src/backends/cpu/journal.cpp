#include "backends/cpu/journal.h"

#include <algorithm>

#include "backends/cpu/kernels.h"

namespace pumice::cpu {

Journal::Journal(const Graph& graph) {
  if (graph.states.empty()) return;
  const auto consumers = graph.consumers();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto* state = node.as<prim::State>();
    const bool is_state = state ? graph.states[state->position].unit == Unit::Cpu
                                : node.is<prim::Scatter>() && may_overwrite(node.inputs[0]);
    if (!is_state || consumers[id].size() != 1 || consumers[id][0] == kNoNode) continue;
    const Node& reader = graph[consumers[id][0]];
    if (reader.is<prim::Scatter>() && reader.inputs[0] == id &&
        std::ranges::count(reader.inputs, id) == 1)
      writable_.insert(id);
  }
}

void Journal::Entry::read_into(std::vector<std::byte>& elements) const {
  const size_t width = size_of(target.dtype);
  for (size_t i = 0; i < offsets.size(); ++i)
    copy_element(target.data + offsets[i] * width, &elements[i * width], width);
}

void Journal::save(const Array& target, Extents offsets) {
  const std::vector<std::byte> room(offsets.size() * size_of(target.dtype));
  Entry entry{target, std::move(offsets), room, room};
  entry.read_into(entry.saved);
  entries_.push_back(std::move(entry));
}

void Journal::reverse() noexcept {
  std::ranges::reverse(entries_);
  for (Entry& entry : entries_) {
    const size_t width = size_of(entry.target.dtype);
    entry.read_into(entry.spare);
    for (size_t i = 0; i < entry.offsets.size(); ++i)
      copy_element(&entry.saved[i * width], entry.target.element(entry.offsets[i]), width);
    entry.saved.swap(entry.spare);
  }
}

}  // namespace pumice::cpu
