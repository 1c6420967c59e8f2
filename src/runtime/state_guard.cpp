#include "runtime/state_guard.h"

#include <algorithm>

#include "cpu/blocks.h"

namespace pumice {
namespace {

Array without_repeats(Array array) {
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.strides[axis] == 0 && array.shape[axis] > 1) array.shape[axis] = 1;
  }
  return array;
}

// A copy, without its repeats, that outlasts the inputs and the file.
Array owned(const Array& array) {
  Array copy = Array::of(cpu::copy_of(without_repeats(array)));
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (copy.shape[axis] != array.shape[axis]) copy.strides[axis] = 0;
  }
  copy.shape = array.shape;
  return copy;
}

bool have_same_elements(const Array& a, const Array& b) {
  const Array first = cpu::dense(without_repeats(a));
  const Array second = cpu::dense(without_repeats(b));
  return first.shape == second.shape &&
         std::equal(first.data, first.data + first.nbytes(), second.data);
}

// The positions that a sort gives are in range for an axis as long as the sorted one.
bool is_sure_to_fit(const Graph& graph, NodeId index, const Expr& extent) {
  const Node& base = graph[graph.base_of(index)];
  return base.is<prim::Sort>() && provably_nonnegative(extent - base.type.shape.back()) &&
         graph.view_of_base(index).valid == 1;
}

}  // namespace

StateGuard::StateGuard(const Blueprint& blueprint, const GpuProgram& gpu,
                       const std::vector<Array>& states)
    : program_(blueprint.program()),
      compilation_(blueprint.compilation()),
      graph_(compilation_->graph),
      gpu_(gpu) {
  const std::vector<bool> on_host = find_host_nodes();
  const std::vector<Check> checks = find_checks();
  needs_copy_ = !graph_.measured.empty() || !graph_.assertions.empty() ||
                 !blueprint.bodies().empty() ||
                !std::ranges::all_of(checks, [&](const Check& c) { return on_host[c.index]; });
  if (needs_copy_) return;

  std::vector<bool> needed(graph_.size());
  std::vector<NodeId> pending;
  for (const Check& check : checks) pending.push_back(check.index);
  while (!pending.empty()) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (needed[id]) continue;
    needed[id] = true;
    const Node& node = graph_[id];
    if (!node.is_constant) pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    if (const auto* state = node.as<prim::State>())
      pending.push_back(graph_.states[state->position].next);
  }

  const std::vector<NodeId> first_equal = find_equal_nodes(needed, states);
  for (Check check : checks) {
    check.index = first_equal[check.index];
    const auto is_same = [&](const Check& other) {
      return other.index == check.index && other.extent == check.extent &&
             other.wraps_negative == check.wraps_negative;
    };
    if (std::ranges::any_of(checks_, is_same)) continue;
    checks_.push_back(check);
    targets_.push_back(check.index);
  }
  std::map<NodeId, Counter> counters;
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (!needed[id]) continue;
    if (graph_[id].is<prim::Input>()) inputs_.push_back(id);
    if (graph_[id].is_constant) constants_[id] = owned(cpu::evaluate_constant(graph_, id));
    if (const auto* state = graph_[id].as<prim::State>()) {
      const Counter first{{}, graph_.states[state->position].next, owned(states[state->position])};
      counters.try_emplace(first_equal[id], first).first->second.nodes.push_back(id);
    }
  }
  for (const auto& [id, counter] : counters) {
    counters_.push_back(counter);
    targets_.push_back(counter.next);
  }
}

// The nodes that the host computes quickly, and to the same bits as the GPU.
std::vector<bool> StateGuard::find_host_nodes() const {
  constexpr int64_t kMostElements = 1 << 16;
  std::vector<bool> on_host(graph_.size(), true);
  for (bool changed = true; std::exchange(changed, false);) {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      const auto* state = node.as<prim::State>();
      const bool suits =
          !is_floating(node.type.dtype) &&
          (node.is<prim::View, prim::Input>() || node.type.size().hint() <= kMostElements) &&
          (node.is_constant ||
           std::ranges::all_of(node.inputs, [&](NodeId input) { return on_host[input]; })) &&
          (!state || on_host[graph_.states[state->position].next]);
      changed |= on_host[id] && !suits;
      on_host[id] = suits;
    }
  }
  return on_host;
}

std::vector<StateGuard::Check> StateGuard::find_checks() const {
  const std::vector<bool> live = graph_.live();
  std::vector<Check> checks;
  for (NodeId id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    if (!live[id] || node.is_constant || !node.is<prim::Gather, prim::Scatter>()) continue;
    const IndirectMap& map = node.is<prim::Gather>() ? node.as<prim::Gather>()->source
                                                     : node.as<prim::Scatter>()->target;
    auto index = node.inputs.end();
    for (size_t axis = map.coordinates.size(); axis-- > 0;) {
      const Expr& extent = graph_[node.inputs[0]].type.shape[axis];
      if (!map.coordinates[axis] && !is_sure_to_fit(graph_, *--index, extent))
        checks.push_back({id, *index, extent, map.wraps_negative});
    }
  }
  return checks;
}

// For each needed node, the first that has its value in every call. Each layer of a decoder has a
// counter of its own, and keeping up with them all would take as long as the GPU's work. States
// that start equal are taken to stay so, until their next values are found to differ.
std::vector<NodeId> StateGuard::find_equal_nodes(const std::vector<bool>& needed,
                                                 const std::vector<Array>& states) const {
  std::vector<NodeId> first_equal(graph_.size(), kNoNode);
  for (std::vector<NodeId> assumed; assumed != first_equal;) {
    assumed = first_equal;
    std::map<std::vector<NodeId>, std::vector<NodeId>> by_inputs;
    const auto is_equal = [&](NodeId a, NodeId b) {
      const auto* first = graph_[a].as<prim::State>();
      const auto* second = graph_[b].as<prim::State>();
      if (graph_[a].type != graph_[b].type) return false;
      if (graph_[a].is_constant && graph_[b].is_constant) {
        return have_same_elements(cpu::evaluate_constant(graph_, a),
                                  cpu::evaluate_constant(graph_, b));
      }
      if (!first || !second) return graph_[a].primitive == graph_[b].primitive;
      return assumed[a] == assumed[b] &&
             assumed[graph_.states[first->position].next] ==
                 assumed[graph_.states[second->position].next] &&
             have_same_elements(states[first->position], states[second->position]);
    };
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!needed[id]) continue;
      std::vector<NodeId> inputs{kNoNode};
      if (!graph_[id].is_constant) inputs = graph_[id].inputs;
      for (NodeId& input : inputs) input = input == kNoNode ? input : first_equal[input];
      std::vector<NodeId>& peers = by_inputs[inputs];
      const auto match =
          std::ranges::find_if(peers, [&](NodeId peer) { return is_equal(peer, id); });
      first_equal[id] = match == peers.end() ? peers.emplace_back(id) : *match;
    }
  }
  return first_equal;
}

void StateGuard::verify(const Check& check, const Sizes& sizes) const {
  const Array indices = cpu::dense(without_repeats(values_.at(check.index)), DType::Int64);
  const int64_t extent = check.extent.evaluate(sizes);
  for (const int64_t index : std::span(indices.as<int64_t>(), indices.size())) {
    if (index >= (check.wraps_negative ? -extent : 0) && index < extent) continue;
    throw cpu::NodeError(fmt::format("index {} is out of range for a size of {}", index, extent),
                         check.user);
  }
}

void StateGuard::begin(const Sizes& sizes, const cpu::Values& values) {
  if (needs_copy_) {
    const vulkan::Arenas& arenas = gpu_.arenas();
    if (!backup_)
      backup_ = std::make_unique<vulkan::Backup>(arenas.device(), arenas.memory_of({Arena::State}));
    return backup_->save();
  }
  values_ = constants_;
  for (const NodeId id : inputs_) values_[id] = values.at(id);
  for (const Counter& counter : counters_) {
    for (const NodeId id : counter.nodes) values_[id] = counter.value;
  }
  try {
    cpu::evaluate(graph_, targets_, sizes, values_);
    for (const Check& check : checks_) verify(check, sizes);
  } catch (const cpu::NodeError& error) {
    fail("{}: {}", describe_ops(program_, graph_[error.node].origin.ops), error.what());
  }
}

void StateGuard::commit() {
  for (Counter& counter : counters_) counter.value = owned(values_.at(counter.next));
}

void StateGuard::roll_back() {
  if (backup_) backup_->restore();
}

}  // namespace pumice
