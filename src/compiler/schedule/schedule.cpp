// Cuts the graph into stages, gives stored values their buffers, and orders the kernels.
#include "compiler/schedule/schedule.h"

#include <algorithm>

#include "compiler/schedule/absorb_norms.h"
#include "compiler/schedule/bindings.h"
#include "kernels/building/half_range.h"
#include "kernels/rows/rows.h"

namespace pumice {
namespace {

class Scheduler {
 public:
  Scheduler(const Graph& graph, const DeviceProfile& profile, const Restrictions& restrictions,
            const Layout& placed)
      : graph_(graph),
        profile_(profile),
        restrictions_(restrictions),
        placed_(placed),
        live_(graph.live()),
        stage_(graph.size()) {
    schedule_.uses_layout = !placed.empty();
    schedule_.weight_allocations.resize(placed.weight_allocations.size());
    schedule_.state_allocations.resize(placed.state_allocations.size());
  }

  Schedule run() && {
    find_stages();
    std::set<NodeId> required;
    for (const auto& [root, targets] : exports_) required.insert(root);
    for (int position = 0; position < std::ssize(graph_.states); ++position) {
      if (graph_.states[position].unit == Unit::Cpu) continue;
      required.insert(graph_.states[position].next);
      state_written_by_[graph_.states[position].next] = position;
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (needs_own_kernel(id)) required.insert(id);
    }
    fusion_ = fuse(graph_, required, restrictions_.unfused_ops, stage_);
    absorbed_norms_ = absorb_norms(graph_, fusion_, required, restrictions_.unfused_ops, stage_);
    place_states();

    std::vector<NodeId> roots;
    for (const auto& [root, group] : fusion_.groups) roots.push_back(root);
    std::ranges::sort(roots, {}, [&](NodeId root) { return order_of(root); });
    for (const NodeId root : roots) attempt(root, [&] { add_group(fusion_.groups.at(root)); });
    for (const auto& [root, state] : late_state_writes_) {
      attempt(root, [&, root = root, state = state] {
        add_kernel(templates::build_copy(builder_for(root), root, root, state), last_stage_);
      });
    }
    if (!rejections_.empty()) throw KernelsRejected(std::move(rejections_));
    return std::move(schedule_);
  }

 private:
  bool is_on_gpu(NodeId id) const {
    const Node& node = graph_[id];
    if (const auto* state = node.as<prim::State>())
      return graph_.states[state->position].unit == Unit::Gpu;
    return node.computes() && node.origin.unit == Unit::Gpu;
  }

  // Where bindings are few they are shared, and two large tables do not fit in one.
  bool needs_own_kernel(NodeId id) const {
    constexpr int64_t kEnoughBindings = 24;
    const Node& node = graph_[id];
    return live_[id] && node.is<prim::Gather>() && is_on_gpu(id) &&
           profile_.limits.storage_buffers < kEnoughBindings &&
           graph_[node.inputs[0]].is_constant &&
           graph_[node.inputs[0]].type.nbytes().hint() > profile_.limits.binding_bytes / 4;
  }

  std::pair<int, NodeId> order_of(NodeId root) const { return {stage_[root], root}; }

  // Each node runs as early as it can, which gives the fewest partitions.
  void find_stages() {
    std::set<NodeId> cpu_results;
    const auto note_read = [&](NodeId input, bool by_gpu, int stage) {
      const NodeId base = graph_.base_of(input);
      if (is_on_gpu(base) && !by_gpu) exports_[base].insert(base);
      if (!is_on_gpu(base) && graph_[base].computes() && (by_gpu || stage != stage_[base]))
        cpu_results.insert(base);
    };
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!live_[id]) continue;
      const Node& node = graph_[id];
      const bool on_cpu = node.computes() && !is_on_gpu(id);
      for (const NodeId size : node.measures) stage_[id] = std::max(stage_[id], stage_[size]);
      for (const NodeId input : node.inputs) {
        const bool comes_back = on_cpu && is_on_gpu(graph_.base_of(input));
        stage_[id] = std::max(stage_[id], stage_[input] + (comes_back ? 1 : 0));
      }
      last_stage_ = is_on_gpu(id) ? std::max(last_stage_, stage_[id]) : last_stage_;
      schedule_.stages.resize(std::max<size_t>(schedule_.stages.size(), stage_[id] + 1));
      if (!node.computes()) continue;
      for (const NodeId input : node.inputs) note_read(input, !on_cpu, stage_[id]);
    }
    for (const NodeId output : graph_.answers()) {
      if (is_on_gpu(graph_.base_of(output)))
        export_output(output);
      else
        note_read(output, false, -1);
    }
    for (const StateSlot& state : graph_.states) {
      if (state.unit == Unit::Cpu) note_read(state.next, false, -1);
    }
    cpu_results.insert(graph_.measured.begin(), graph_.measured.end());
    for (const NodeId id : cpu_results) schedule_.stages[stage_[id]].cpu_results.push_back(id);
  }

  // Views that only move elements are done by the store that writes the output. One that selects
  // gets a kernel, and one that repeats is left to the host.
  void export_output(NodeId output) {
    while (!graph_[output].measures.empty() ||
           graph_[output].type.size().hint() > graph_[graph_.base_of(output)].type.size().hint()) {
      output = graph_[output].inputs[0];
    }
    NodeId root = output;
    while (graph_[root].is<prim::View>() && graph_[root].as<prim::View>()->is_bijection()) {
      root = graph_[root].inputs[0];
    }
    exports_[root].insert(output);
  }

  // Where it lies already, or else after the others. An allocation that exists cannot grow.
  void allocate(Buffer& buffer, int64_t bytes, const std::vector<int64_t>& existing,
                std::vector<int64_t>& sizes) const {
    if (const Buffer* same = placed_.find(graph_, buffer)) {
      buffer.allocation = same->allocation;
      buffer.offset = same->offset;
      sizes[same->allocation] = existing[same->allocation];
      return;
    }
    if (sizes.size() == existing.size() || sizes.back() + bytes > profile_.limits.allocation_bytes)
      sizes.push_back(0);
    buffer.allocation = static_cast<int>(sizes.size()) - 1;
    buffer.offset = std::exchange(sizes.back(), sizes.back() + bytes);
  }

  BufferId add_buffer(TensorType type, Arena arena, NodeId node) {
    Buffer buffer{std::move(type), arena, node};
    const int64_t bytes =
        round_up(std::max<int64_t>(buffer.type.nbytes().hint(), 1), buffer_alignment(profile_));
    if (arena == Arena::Faults)
      buffer.offset = std::exchange(schedule_.fault_bytes, schedule_.fault_bytes + bytes);
    if (arena == Arena::State)
      allocate(buffer, bytes, placed_.state_allocations, schedule_.state_allocations);
    if (arena == Arena::Weights)
      allocate(buffer, bytes, placed_.weight_allocations, schedule_.weight_allocations);
    schedule_.buffers.push_back(std::move(buffer));
    return static_cast<BufferId>(schedule_.buffers.size()) - 1;
  }

  TensorType stored_type(NodeId id) const {
    const Node& node = graph_[id];
    return {node.stored_as_half ? DType::Float16 : node.type.dtype, node.type.shape};
  }

  // The copy of `original` that products read, if its node has one.
  std::optional<BufferId> add_half_copy(BufferId original) {
    const Buffer buffer = schedule_.buffers[original];
    if (!graph_[buffer.node].has_half_copy) return std::nullopt;
    const BufferId copy =
        add_buffer({DType::Float16, buffer.type.shape}, buffer.arena, buffer.node);
    return schedule_.buffers[original].half_copy = copy;
  }

  // Copying a small state aside is quicker than a kernel for its log.
  bool suits_undo_log(NodeId scatter) const {
    constexpr int64_t kSmallState = 16 << 10;
    constexpr int64_t kLeastSaving = 4;
    const Node& node = graph_[scatter];
    return node.is<prim::Scatter>() && node.type.nbytes().hint() > kSmallState &&
           graph_[node.inputs[1]].type.size().hint() * kLeastSaving <= node.type.size().hint();
  }

  // Those that are saved whole come first, so that one command copies them all.
  void place_states() {
    std::vector<NodeId> states;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].is<prim::State>() && is_on_gpu(id)) states.push_back(id);
    }
    const auto position_of = [&](NodeId id) { return graph_[id].as<prim::State>()->position; };
    std::ranges::stable_partition(states, [&](NodeId id) {
      return !suits_undo_log(graph_[graph_.states[position_of(id)].next].inputs[0]);
    });
    for (const NodeId id : states) {
      state_nodes_[position_of(id)] = id;
      buffer_of_[id] = add_buffer(stored_type(id), Arena::State, id);
      if (exports_.contains(id)) attempt(id, [&] { add_exports_by_copy(id); });
    }
    schedule_.saved_state_bytes.resize(schedule_.state_allocations.size());
  }

  void save_state(BufferId state, int stage) {
    if (!saved_states_.insert(state).second) return;
    const Buffer& buffer = schedule_.buffers[state];
    schedule_.stages[stage].saved_states.push_back(state);
    int64_t& saved = schedule_.saved_state_bytes[buffer.allocation];
    saved = std::max(saved, buffer.offset + buffer.type.nbytes().offset());
  }

  // Says whether the scatter into `target` now has one.
  bool add_undo_log(NodeId scatter, BufferId target) {
    const Expr count = graph_[graph_[scatter].inputs[1]].type.size();
    if (schedule_.buffers[target].arena != Arena::State || saved_states_.contains(target) ||
        count == 0 || !suits_undo_log(scatter))
      return false;
    const auto entries = [&](DType dtype) {
      return add_buffer({dtype, {count}}, Arena::Activations, kNoNode);
    };
    const UndoLog log{static_cast<int>(schedule_.kernels.size()), target,
                      entries(graph_[scatter].type.dtype), entries(DType::Int32)};
    add_kernel(
        templates::build_undo_log(builder_for(scatter), scatter, target, log.values, log.positions),
        stage_[scatter]);
    schedule_.stages[stage_[scatter]].undo_logs.push_back(log);
    return true;
  }

  std::optional<BufferId> buffer_to_read(NodeId id) {
    if (!fusion_.readers.contains(id) && !buffer_of_.contains(id)) return std::nullopt;
    if (!buffer_of_.contains(id)) {
      const bool is_weight = graph_[id].is_constant;
      buffer_of_[id] =
          add_buffer(stored_type(id), is_weight ? Arena::Weights : Arena::Activations, id);
      if (is_weight) add_half_copy(buffer_of_[id]);
      if (!is_weight) schedule_.stages[stage_[id]].uploads.push_back(buffer_of_[id]);
    }
    return buffer_of_[id];
  }

  KernelBuilder builder_for(NodeId root) {
    const auto is_restricted = [&](int op) { return restrictions_.base_tier_ops.contains(op); };
    const bool base_tier = std::ranges::any_of(graph_[root].origin.ops, is_restricted);
    return {graph_, schedule_.buffers, [this](NodeId id) { return buffer_to_read(id); },
            base_tier ? Features() : profile_.features};
  }

  Destination export_destination(NodeId root, NodeId target) {
    IndexMap place{axes_of(graph_[target].type.shape)};
    for (NodeId id = target; id != root; id = graph_[id].inputs[0]) {
      place = place.after(graph_[id].as<prim::View>()->inverse.value());
    }
    const BufferId buffer = add_buffer(graph_[target].type, Arena::Activations, target);
    schedule_.stages[stage_[root]].downloads.push_back(buffer);
    return {buffer, place.coordinates};
  }

  void add_exports_by_copy(NodeId root) {
    for (const NodeId target : exports_[root]) {
      const BufferId buffer = export_destination(root, target).buffer;
      add_kernel(templates::build_copy(builder_for(root), root, target, buffer), stage_[root]);
    }
  }

  // Whether `root` may overwrite the buffer of `id`, because no later kernel reads that value.
  bool is_last_reader(NodeId root, NodeId id) const {
    const auto readers = fusion_.readers.find(id);
    return readers == fusion_.readers.end() ||
           std::ranges::all_of(readers->second,
                               [&](NodeId other) { return order_of(other) <= order_of(root); });
  }

  void add_group(const Group& group) {
    const NodeId root = group.root;
    if (graph_[root].is<prim::Scatter>()) return add_scatter(root);
    if (state_written_by_.contains(root)) return add_state_write(group);

    std::vector<Destination> destinations;
    for (const NodeId target : exports_[root])
      destinations.push_back(export_destination(root, target));
    const Coordinates axes = axes_of(graph_[root].type.shape);
    std::optional<BufferId> own;
    if (exports_[root].contains(root) && !graph_[root].stored_as_half) {
      own = destinations[0].buffer;  // The root comes before its views.
    } else if (fusion_.readers.contains(root)) {
      own = add_buffer(stored_type(root), Arena::Activations, root);
      destinations.push_back({*own, axes, true});
    }
    if (const auto copy = own ? add_half_copy(*own) : std::nullopt)
      destinations.push_back({*copy, axes, true});
    for (const auto& [id, position] : group.byproducts) {
      buffer_of_[id] = add_buffer(stored_type(id), Arena::Activations, id);
      destinations.push_back({.buffer = buffer_of_[id], .position = position, .byproduct = id});
      if (const auto copy = add_half_copy(buffer_of_[id]))
        destinations.push_back({.buffer = *copy, .position = position, .byproduct = id});
    }
    add_kernels_by_size(group, destinations);
    if (own) buffer_of_[root] = *own;
  }

  // Where a length is dynamic, a product has one kernel for few rows and one for many.
  void add_kernels_by_size(const Group& group, const std::vector<Destination>& destinations) {
    const auto absorbed = absorbed_norms_.find(group.root);
    const Expr is_needed = absorbed == absorbed_norms_.end() ? 1 : 1 - absorbed->second;
    if (is_needed == 0) return;
    for (const auto& [kind, condition] : choose_templates(graph_, group)) {
      KernelBuilder builder = builder_for(group.root);
      Group built = group;
      const NodeId norm =
          kind->absorbs_norms() ? graph_.base_of(graph_[group.anchor].inputs[0]) : kNoNode;
      if (absorbed_norms_.contains(norm)) {
        built.columns = fusion_.groups.at(norm).columns;
        builder.lookup = [&](NodeId id) { return id == norm ? std::nullopt : buffer_to_read(id); };
      }
      Kernel kernel = kind->build(builder, built, destinations);
      kernel.condition = condition * is_needed;
      add_kernel(std::move(kernel), stage_[group.root]);
    }
  }

  // In place if the base is not needed again, which is how a cache is updated without a copy.
  void add_scatter(NodeId root) {
    const KernelBuilder builder = builder_for(root);
    const NodeId base = graph_[root].inputs[0];
    std::optional<Kernel> kernel;
    if (buffer_of_.contains(base) && is_on_gpu(base) && exports_[base].empty() &&
        is_last_reader(root, base) &&
        (graph_[base].is<prim::State>() || stored_type(base) == stored_type(root))) {
      kernel = templates::build_scatter(builder, root, buffer_of_[base]);
      if (std::ranges::count(kernel->reads(), buffer_of_[base]) != 0) kernel.reset();
    }
    if (!kernel) {
      const BufferId target = add_buffer(stored_type(root), Arena::Activations, root);
      add_kernel(templates::build_copy(builder, root, base, target), stage_[root]);
      kernel = templates::build_scatter(builder, root, target);
    }
    buffer_of_[root] = kernel->stores[0].buffer;
    held_by_[buffer_of_[root]] = root;
    const bool is_logged = add_undo_log(root, buffer_of_[root]);
    add_kernel(std::move(*kernel), stage_[root], is_logged);
    add_exports_by_copy(root);
  }

  // Straight into the state if each thread reads only what it then writes; else by way of a copy.
  void add_state_write(const Group& group) {
    const NodeId root = group.root;
    const BufferId state = buffer_of_.at(state_nodes_.at(state_written_by_.at(root)));
    const NodeId source = graph_[root].inputs[0];
    if (buffer_of_.contains(source) && buffer_of_[source] == state) return;

    const KernelBuilder builder = builder_for(root);
    const Coordinates axes = axes_of(graph_[root].type.shape);
    const Template& kind = general_template(graph_, group);
    Kernel direct = kind.build(builder, group, {{state, axes}});
    const auto reads_elsewhere = [&](const Scalar& load) {
      return load.buffer == state &&
             (!direct.is_elementwise || load.index != direct.stores[0].offset);
    };
    const NodeId held = held_by_.contains(state) ? held_by_[state] : schedule_.buffers[state].node;
    if (is_last_reader(root, held) && std::ranges::none_of(direct.scalars, reads_elsewhere)) {
      return add_kernel(std::move(direct), stage_[root]);
    }
    const BufferId temporary = add_buffer(stored_type(root), Arena::Activations, root);
    add_kernel(kind.build(builder, group, {{temporary, axes}}), stage_[root]);
    buffer_of_[root] = temporary;
    late_state_writes_.emplace_back(root, state);
  }

  void attempt(NodeId root, const std::function<void()>& step) {
    ops_in_hand_ = graph_[root].origin.ops;
    try {
      step();
    } catch (const Error& error) {
      rejections_.emplace_back(ops_in_hand_, error);
    }
  }

  // Puts the kernel in the first level after all that it depends on.
  void add_kernel(Kernel kernel, int stage, bool is_logged = false) {
    if (kernel.rows == 0) return;
    if (!kernel.ops.empty()) ops_in_hand_ = kernel.ops;
    for (const Store& store : kernel.stores) {
      if (schedule_.buffers[store.buffer].arena == Arena::State && !is_logged)
        save_state(store.buffer, stage);
    }
    watch_stores(kernel, graph_, schedule_.buffers);
    if (std::ranges::count(kernel.scalars, Scalar::Kind::Checked, &Scalar::kind) != 0 ||
        std::ranges::any_of(kernel.stores, &Store::is_watched) ||
        !kernel.watched_operands.empty()) {
      kernel.fault_buffer =
          add_buffer({DType::UInt8, {int64_t{sizeof(FaultRecord)}}}, Arena::Faults, kNoNode);
    }
    bind_tensors(kernel, schedule_.buffers, profile_);

    std::pair<int, int> after{stage, -1};
    for (const BufferId id : kernel.reads())
      after = std::max(after, last_write_[id].value_or(after));
    for (const BufferId id : kernel.writes())
      after = std::max(after, last_access_[id].value_or(after));
    const std::pair place{stage, after.second + 1};
    for (const BufferId id : kernel.writes()) last_write_[id] = place;
    for (const BufferId id : joined(kernel.reads(), kernel.writes())) {
      last_access_[id] = std::max(last_access_[id].value_or(place), place);
    }
    auto& levels = schedule_.stages[stage].levels;
    levels.resize(std::max<size_t>(levels.size(), place.second + 1));
    levels[place.second].push_back(static_cast<int>(schedule_.kernels.size()));
    schedule_.kernels.push_back(std::move(kernel));
  }

  const Graph& graph_;
  const DeviceProfile& profile_;
  const Restrictions& restrictions_;
  const Layout& placed_;
  const std::vector<bool> live_;
  std::vector<int> stage_;
  int last_stage_ = 0;
  std::map<NodeId, std::set<NodeId>>
      exports_;  // for each root, it or the views of it that the host reads
  std::map<NodeId, int> state_written_by_;
  std::map<int, NodeId> state_nodes_;
  Fusion fusion_;
  std::map<NodeId, Expr> absorbed_norms_;
  std::map<NodeId, BufferId> buffer_of_;
  std::map<BufferId, NodeId> held_by_;  // for a buffer updated in place, its latest value
  std::set<BufferId> saved_states_;
  std::vector<std::pair<NodeId, BufferId>> late_state_writes_;
  std::map<BufferId, std::optional<std::pair<int, int>>> last_write_;  // as stage and level
  std::map<BufferId, std::optional<std::pair<int, int>>> last_access_;
  std::vector<int> ops_in_hand_;
  std::vector<Rejection> rejections_;
  Schedule schedule_;
};

}  // namespace

std::vector<int> Schedule::running_order(const Sizes& sizes) const {
  std::vector<int> order;
  for (const Stage& stage : stages) {
    for (const std::vector<int>& level : stage.levels)
      order.insert(order.end(), level.begin(), level.end());
  }
  std::erase_if(order, [&](int index) { return !kernels[index].runs_at(sizes); });
  return order;
}

int64_t buffer_alignment(const DeviceProfile& profile) {
  constexpr int64_t kCacheLine = 128;
  return std::max(profile.limits.binding_alignment, kCacheLine);
}

Schedule make_schedule(const Graph& graph, const DeviceProfile& profile,
                       const Restrictions& restrictions, const Layout& placed) {
  return Scheduler(graph, profile, restrictions, placed).run();
}

}  // namespace pumice
