#include "compiler/passes/passes.h"
#include "ir/value.h"

namespace pumice::passes {

Graph place_state(Graph graph) {
  const auto on_gpu = [&](NodeId id) {
    return graph[id].computes() && graph[id].origin.unit == Unit::Gpu;
  };
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id] || !on_gpu(id)) continue;
    for (const NodeId input : graph[id].inputs) {
      const auto* state = graph[graph.base_of(input)].as<prim::State>();
      if (state) graph.states[state->position].unit = Unit::Gpu;
    }
  }
  for (StateSlot& state : graph.states) {
    const NodeId producer = graph.base_of(state.next);
    if (on_gpu(producer)) state.unit = Unit::Gpu;
    if (state.unit == Unit::Cpu) continue;
    graph.current_origin = on_gpu(producer) ? graph[producer].origin : Origin();
    state.next = copy({&graph, state.next}).id;
    graph[state.next].is_constant = false;
  }
  return graph;
}

}  // namespace pumice::passes
