#include "compiler/replace_weights.h"

#include <algorithm>

#include "compiler/passes/premises.h"

namespace pumice {
namespace {

const StoredArray* replacement_of(const Node& node, const Replacements& replacements) {
  const auto* constant = node.as<prim::Constant>();
  return constant ? replacements.find(constant->array) : nullptr;
}

bool holds_any(const Graph& graph, const Replacements& replacements) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* loop = graph[id].as<prim::Loop>();
    if (replacement_of(graph[id], replacements) || (loop && holds_any(*loop->body, replacements)))
      return true;
  }
  return false;
}

Graph with_replacements(Graph graph, const Replacements& replacements) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const StoredArray* next = replacement_of(graph[id], replacements))
      graph[id].primitive = prim::Constant{*next};
  }
  return graph;
}

}  // namespace

void Replacements::add(const StoredArray& old, const StoredArray& next) {
  for (auto [at, end] = pairs_.equal_range(old.bytes.place()); at != end; ++at) {
    if (at->second.first == old) return void(at->second.second = next);
  }
  pairs_.emplace(old.bytes.place(), std::pair{old, next});
}

const StoredArray* Replacements::find(const StoredArray& old) const {
  for (auto [at, end] = pairs_.equal_range(old.bytes.place()); at != end; ++at) {
    if (at->second.first == old) return &at->second.second;
  }
  return nullptr;
}

SourceProgram replace_weights(SourceProgram program, const Replacements& replacements) {
  const auto replace = [&](StoredArray& array) {
    if (const StoredArray* next = replacements.find(array)) array = *next;
  };
  for (auto& [input, array] : program.payloads) replace(array);
  for (auto& [name, array] : program.unused_payloads) {
    if (array) replace(*array);
  }
  return program;
}

std::optional<Executable> replace_weights(const Executable& executable,
                                          const Replacements& replacements) {
  const auto is_touched = [&](const auto& body) { return holds_any(*body.first, replacements); };
  if (std::ranges::any_of(executable.bodies, is_touched)) return std::nullopt;
  Executable next = executable;
  for (Premise& premise : next.graph.premises) {
    if (!holds_any(*premise.graph, replacements)) continue;
    premise.graph = std::make_shared<Graph>(with_replacements(*premise.graph, replacements));
    if (!passes::holds(premise)) return std::nullopt;
  }
  next.graph = with_replacements(std::move(next.graph), replacements);
  const auto lowered = std::make_shared<ops::Lowered>(*next.lowered);
  lowered->graph = with_replacements(std::move(lowered->graph), replacements);
  next.lowered = lowered;
  next.program = std::make_shared<SourceProgram>(replace_weights(*next.program, replacements));
  next.notes.clear();
  return next;
}

std::vector<bool> find_changed_constants(const Graph& graph, const Replacements& replacements) {
  std::vector<bool> changed(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    changed[id] = replacement_of(node, replacements) ||
                  (node.is_constant &&
                   std::ranges::any_of(node.inputs, [&](NodeId input) { return changed[input]; }));
  }
  return changed;
}

}  // namespace pumice
