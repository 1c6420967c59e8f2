#include "compiler/schedule/build_kernels.h"

#include <algorithm>

#include "compiler/schedule/write_in_place.h"
#include "kernels/rows/rows.h"

namespace pumice {
namespace {

// Those that are saved whole come first, so that one command copies them all.
std::vector<NodeId> states_in_memory_order(const Graph& graph) {
  std::vector<NodeId> states;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].is<prim::State>() && lives_on_gpu(graph, id)) states.push_back(id);
  }
  std::ranges::stable_partition(states, [&](NodeId id) {
    const NodeId writer = graph.states[graph[id].as<prim::State>()->position].next;
    return !suits_undo_log(graph, graph[writer].inputs[0]);
  });
  return states;
}

std::vector<NodeId> roots_in_order(const Partition& partition, const Fusion& fusion) {
  std::vector<NodeId> roots;
  for (const auto& [root, group] : fusion.groups) roots.push_back(root);
  std::ranges::sort(roots, {}, [&](NodeId root) { return partition.order_of(root); });
  return roots;
}

void add_exports_by_copy(Draft& draft, NodeId root) {
  for (const NodeId target : draft.partition.exports_of(root)) {
    const BufferId buffer = draft.buffers.add_export(root, target).buffer;
    draft.add_kernel(templates::build_copy(draft.builder_for(root), root, target, buffer),
                     draft.partition.stages[root]);
  }
}

// Where a length is dynamic, a product has one kernel for few rows and one for many.
void add_kernels_by_size(Draft& draft, const Group& group) {
  const Graph& graph = draft.graph;
  Destinations destinations = draft.buffers.add_results(group);
  std::set<BufferId> logged;
  for (const auto& [scatter, update] : group.scatters) {
    const BufferId state = draft.buffers.find(graph[scatter].inputs[0]).value();
    destinations.push_back({.buffer = state, .scatter = scatter});
    draft.buffers.assign(scatter, state);
    if (add_undo_log(draft, scatter, state)) logged.insert(state);
  }
  const std::map<NodeId, Expr>& absorbed = draft.fusion.absorbed_norms;
  Expr is_needed = absorbed.contains(group.root) ? 1 - absorbed.at(group.root) : 1;
  // An axis of 0 or 1 is a switch between ways of computing one value.
  for (const Expr& size : graph[group.root].type.shape) {
    if (size.min() == 0 && size.max() == 1) is_needed = is_needed * size;
  }
  if (is_needed == 0) return;
  for (const auto& [kind, condition] : choose_templates(graph, group)) {
    KernelBuilder builder = draft.builder_for(group.root);
    Group built = group;
    const NodeId norm =
        kind->absorbs_norms() ? graph.base_of(graph[group.anchor].inputs[0]) : kNoNode;
    if (absorbed.contains(norm)) {
      built.columns = draft.fusion.groups.at(norm).columns;
      builder.lookup = [&](NodeId id) {
        return id == norm ? std::nullopt : draft.buffers.to_read(id);
      };
    }
    Kernel kernel = kind->build(builder, built, destinations);
    kernel.condition = condition * is_needed;
    draft.add_kernel(std::move(kernel), draft.partition.stages[group.root], logged);
  }
}

}  // namespace

Schedule build_kernels(const Graph& graph, const Partition& partition, const Fusion& fusion,
                       const DeviceProfile& profile, const std::set<int>& base_tier_ops) {
  Schedule schedule;
  for (const std::vector<NodeId>& results : partition.cpu_results)
    schedule.stages.push_back({.cpu_results = results});
  Draft draft{graph, partition, fusion, profile, base_tier_ops, schedule};

  // It goes on after a rejection, so that one more round of compiling answers them all.
  std::vector<Rejection> rejections;
  const auto attempt = [&](NodeId root, const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      rejections.emplace_back(graph[root].origin.ops, error);
    }
  };
  for (const NodeId state : states_in_memory_order(graph)) {
    draft.buffers.add_state(state);
    attempt(state, [&] { add_exports_by_copy(draft, state); });
  }
  std::vector<std::pair<NodeId, BufferId>> late_state_writes;
  for (const NodeId root : roots_in_order(partition, fusion)) {
    attempt(root, [&] {
      const Group& group = fusion.groups.at(root);
      if (graph[root].is<prim::Scatter>()) {
        if (!fusion.absorbed_scatters.contains(root)) add_scatter(draft, root);
        add_exports_by_copy(draft, root);
      } else if (partition.state_writers.contains(root)) {
        const BufferId state = draft.buffers.of_state(partition.state_writers.at(root));
        if (!add_state_write(draft, group, state)) late_state_writes.emplace_back(root, state);
      } else {
        add_kernels_by_size(draft, group);
      }
    });
  }
  for (const auto& [root, state] : late_state_writes) {
    attempt(root, [&] {
      draft.add_kernel(templates::build_copy(draft.builder_for(root), root, root, state),
                       partition.last_gpu_stage);
    });
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return schedule;
}

}  // namespace pumice
