#include "compiler/schedule/partition.h"

#include <algorithm>

namespace pumice {
namespace {

int earliest_stage(const Graph& graph, NodeId id, const std::vector<int>& stages) {
  const Node& node = graph[id];
  const bool on_cpu = node.computes() && !lives_on_gpu(graph, id);
  int stage = 0;
  for (const NodeId size : node.measures) stage = std::max(stage, stages[size]);
  for (const NodeId input : node.inputs) {
    const bool comes_back = on_cpu && lives_on_gpu(graph, graph.base_of(input));
    stage = std::max(stage, stages[input] + (comes_back ? 1 : 0));
  }
  return stage;
}

// Whether strides alone make it from something smaller, as in a broadcast.
bool only_repeats(const Graph& graph, NodeId id) {
  NodeId source = id;
  while (graph[source].is<prim::View>() && graph[source].as<prim::View>()->source.is_strided())
    source = graph[source].inputs[0];
  return graph[id].type.size().hint() > graph[source].type.size().hint();
}

// Views that only move elements are done by the store that writes the output. One that only repeats
// them is left to the host, and any other gets a kernel.
void export_output(const Graph& graph, NodeId output, Partition& partition) {
  while (only_repeats(graph, output)) output = graph[output].inputs[0];
  NodeId root = output;
  const auto only_moves = [&](const Node& node) {
    return node.is<prim::View>() && node.as<prim::View>()->is_bijection() &&
           partition.stages[node.inputs[0]] == partition.stages[output];
  };
  while (only_moves(graph[root])) root = graph[root].inputs[0];
  partition.exports[root].insert(output);
  partition.last_gpu_stage = std::max(partition.last_gpu_stage, partition.stages[root]);
}

void find_crossings(const Graph& graph, const std::vector<bool>& live, Partition& partition) {
  constexpr int kAfterAllStages = -1;
  std::set<NodeId> cpu_results(graph.measured.begin(), graph.measured.end());
  const auto note_read = [&](NodeId input, bool by_gpu, int stage) {
    const NodeId base = graph.base_of(input);
    if (lives_on_gpu(graph, base)) {
      if (!by_gpu) partition.exports[base].insert(base);
    } else if (graph[base].computes() && (by_gpu || stage != partition.stages[base])) {
      cpu_results.insert(base);
    }
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id] || !graph[id].computes()) continue;
    for (const NodeId input : graph[id].inputs)
      note_read(input, lives_on_gpu(graph, id), partition.stages[id]);
  }
  for (const NodeId output : graph.answers()) {
    if (lives_on_gpu(graph, graph.base_of(output)))
      export_output(graph, output, partition);
    else
      note_read(output, false, kAfterAllStages);
  }
  for (int position = 0; position < std::ssize(graph.states); ++position) {
    const StateSlot& state = graph.states[position];
    if (state.unit == Unit::Gpu)
      partition.state_writers[state.next] = position;
    else
      note_read(state.next, false, kAfterAllStages);
  }
  for (const NodeId id : cpu_results) partition.cpu_results[partition.stages[id]].push_back(id);
}

}  // namespace

std::set<NodeId> Partition::exports_of(NodeId root) const {
  return exports.contains(root) ? exports.at(root) : std::set<NodeId>();
}

bool lives_on_gpu(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (const auto* state = node.as<prim::State>())
    return graph.states[state->position].unit == Unit::Gpu;
  return node.computes() && node.origin.unit == Unit::Gpu;
}

Partition partition_graph(const Graph& graph) {
  const std::vector<bool> live = graph.live();
  Partition partition{.stages = std::vector<int>(graph.size())};
  int count = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    const int stage = partition.stages[id] = earliest_stage(graph, id, partition.stages);
    count = std::max(count, stage + 1);
    if (lives_on_gpu(graph, id))
      partition.last_gpu_stage = std::max(partition.last_gpu_stage, stage);
  }
  partition.cpu_results.resize(count);
  find_crossings(graph, live, partition);
  return partition;
}

}  // namespace pumice
