#include "compiler/schedule/write_in_place.h"

#include <algorithm>

#include "kernels/rows/rows.h"

namespace pumice {
namespace {

// Whether `root` may overwrite the buffer of `id`, because no later kernel reads that value.
bool is_last_reader(const Draft& draft, NodeId root, NodeId id) {
  const auto is_done = [&](NodeId other) {
    return draft.partition.order_of(other) <= draft.partition.order_of(root);
  };
  const auto readers = draft.fusion.readers.find(id);
  return readers == draft.fusion.readers.end() || std::ranges::all_of(readers->second, is_done);
}

std::optional<Kernel> scatter_into_base(Draft& draft, NodeId scatter) {
  const Graph& graph = draft.graph;
  const NodeId base = graph[scatter].inputs[0];
  const std::optional<BufferId> buffer = draft.buffers.find(base);
  const bool has_same_type = graph[base].is<prim::State>() ||
                             stored_type_of(graph, base) == stored_type_of(graph, scatter);
  if (!buffer || !has_same_type || !lives_on_gpu(graph, base) ||
      draft.partition.exports.contains(base) || !is_last_reader(draft, scatter, base))
    return std::nullopt;
  Kernel kernel = templates::build_scatter(draft.builder_for(scatter), scatter, *buffer);
  const auto reads_base = [&] { return std::ranges::count(kernel.reads(), *buffer) != 0; };
  const NodeId updates = graph[scatter].inputs[1];
  if (!reads_base()) return kernel;
  if (graph[updates].type.size().hint() >= graph[base].type.size().hint()) return std::nullopt;

  // As in `out[t] = f(out[t - 1])`: the updates are set aside, which is less than the base.
  KernelBuilder builder = draft.builder_for(scatter);
  const BufferId aside = draft.buffers.add(graph[updates].type, Arena::Activations, updates);
  Kernel setting_aside = templates::build_copy(builder, scatter, updates, aside);
  builder.lookup = [&](NodeId id) { return id == updates ? aside : draft.buffers.to_read(id); };
  kernel = templates::build_scatter(builder, scatter, *buffer);
  if (reads_base()) return std::nullopt;
  draft.add_kernel(std::move(setting_aside), draft.partition.stages[scatter]);
  return kernel;
}

}  // namespace

bool suits_undo_log(const Graph& graph, NodeId id) {
  constexpr int64_t kSmallState = 16 << 10;  // which is copied quicker than a kernel starts
  constexpr int64_t kLeastSaving = 4;
  const Node& node = graph[id];
  return node.is<prim::Scatter>() && node.type.nbytes().hint() > kSmallState &&
         graph[node.inputs[1]].type.size().hint() * kLeastSaving <= node.type.size().hint();
}

bool add_undo_log(Draft& draft, NodeId scatter, BufferId target) {
  const Node& node = draft.graph[scatter];
  const Expr count = draft.graph[node.inputs[1]].type.size();
  if (draft.schedule.buffers[target].arena != Arena::State || draft.is_copied_aside(target) ||
      count == 0 || !suits_undo_log(draft.graph, scatter))
    return false;
  const auto entries = [&](DType dtype) {
    return draft.buffers.add({dtype, {count}}, Arena::Activations);
  };
  const UndoLog log{static_cast<int>(draft.schedule.kernels.size()), target,
                    entries(node.type.dtype), entries(DType::Int32)};
  const int stage = draft.partition.stages[scatter];
  draft.add_kernel(templates::build_undo_log(draft.builder_for(scatter), scatter, target,
                                             log.values, log.positions),
                   stage);
  draft.schedule.stages[stage].undo_logs.push_back(log);
  return true;
}

void add_scatter(Draft& draft, NodeId scatter) {
  const int stage = draft.partition.stages[scatter];
  std::optional<Kernel> kernel = scatter_into_base(draft, scatter);
  if (!kernel) {
    const KernelBuilder builder = draft.builder_for(scatter);
    const NodeId base = draft.graph[scatter].inputs[0];
    const BufferId copy = draft.buffers.add_for(scatter);
    draft.add_kernel(templates::build_copy(builder, scatter, base, copy), stage);
    kernel = templates::build_scatter(builder, scatter, copy);
  }
  const BufferId target = kernel->stores[0].buffer;
  draft.buffers.assign(scatter, target);
  std::set<BufferId> logged;
  if (add_undo_log(draft, scatter, target)) logged.insert(target);
  draft.add_kernel(std::move(*kernel), stage, logged);
}

bool add_state_write(Draft& draft, const Group& group, BufferId state) {
  const NodeId root = group.root;
  if (draft.buffers.find(draft.graph[root].inputs[0]) == state) return true;

  const int stage = draft.partition.stages[root];
  const KernelBuilder builder = draft.builder_for(root);
  const Coordinates axes = axes_of(draft.graph[root].type.shape);
  const Template& kind = general_template(draft.graph, group);
  Kernel direct = kind.build(builder, group, {{state, axes}});
  const auto reads_elsewhere = [&](const Scalar& load) {
    return load.buffer == state &&
           (!direct.is_elementwise || load.index != direct.stores[0].offset);
  };
  if (is_last_reader(draft, root, draft.buffers.latest_value_in(state)) &&
      std::ranges::none_of(direct.scalars, reads_elsewhere)) {
    draft.add_kernel(std::move(direct), stage);
    return true;
  }
  const BufferId temporary = draft.buffers.add_for(root);
  draft.add_kernel(kind.build(builder, group, {{temporary, axes}}), stage);
  draft.buffers.assign(root, temporary);
  return false;
}

}  // namespace pumice
