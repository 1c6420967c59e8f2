#include "compiler/passes/premises.h"

#include <algorithm>
#include <map>

#include "backends/cpu/blocks.h"
#include "backends/cpu/evaluate.h"
#include "compiler/passes/half_precision.h"

namespace pumice::passes {
namespace {

std::shared_ptr<const Graph> graph_of_constant(const Graph& whole, NodeId output) {
  std::map<NodeId, NodeId> renamed;
  for (std::vector pending{output}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (renamed.emplace(id, kNoNode).second)
      pending.insert(pending.end(), whole[id].inputs.begin(), whole[id].inputs.end());
  }
  const auto graph = std::make_shared<Graph>();
  for (auto& [id, own] : renamed) {
    std::vector<NodeId> inputs = whole[id].inputs;
    for (NodeId& input : inputs) input = renamed.at(input);
    own = graph->add(whole[id].primitive, whole[id].type, std::move(inputs));
  }
  graph->outputs = {renamed.at(output)};
  return graph;
}

Array values_of(const Graph& constant) {
  return cpu::dense(cpu::evaluate_constant(constant, constant.outputs[0]), DType::Float64);
}

}  // namespace

double number_of(const Graph& graph, NodeId id, std::vector<Premise>& premises) {
  const std::shared_ptr<const Graph> constant = graph_of_constant(graph, id);
  const double number = *values_of(*constant).as<double>();
  premises.push_back({constant, number});
  return number;
}

// A pass that hears no leaves the graph as it is, which is right for any values.
bool are_moderate(const Graph& graph, NodeId id, std::vector<Premise>& premises) {
  Premise premise{graph_of_constant(graph, id)};
  if (!holds(premise)) return false;
  premises.push_back(std::move(premise));
  return true;
}

bool holds(const Premise& premise) {
  const Array values = values_of(*premise.graph);
  if (premise.number) return *values.as<double>() == *premise.number;
  return std::all_of(values.as<double>(), values.as<double>() + values.size(), is_moderate);
}

}  // namespace pumice::passes
