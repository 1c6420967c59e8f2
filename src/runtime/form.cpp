#include "runtime/form.h"

#include <algorithm>

#include "compiler/specialize.h"

namespace pumice {
namespace {

Allocations allocations_of(const std::vector<int64_t>& sizes, const Allocations& placed) {
  Allocations all(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 0) continue;
    all[i] = i < placed.size() ? placed[i] : std::make_shared<Allocation>(sizes[i]);
  }
  return all;
}

std::vector<NodeId> constants_read_by_cpu(const Graph& graph, std::vector<NodeId> read) {
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (live[id] && graph[id].computes() && graph[id].origin.unit == Unit::Cpu)
      read.insert(read.end(), graph[id].inputs.begin(), graph[id].inputs.end());
  }
  for (NodeId& id : read) id = graph.base_of(id);
  std::erase_if(read, [&](NodeId id) {
    const Node& node = graph[id];
    return !node.is_constant || (node.inputs.empty() && !node.is<prim::Constant>());
  });
  return read;
}

// Spare room is never worth a rejection, or a shader that needs addresses.
CommandList plan_within_limits(const Executable& executable, const Sizes& sizes, Fit fit,
                               const std::set<BufferId>& resident) {
  const auto plan = [&](Fit how) {
    return plan_memory(executable.schedule, executable.profile, sizes, how, resident);
  };
  if (fit != Fit::Roomy) return plan(fit);
  const auto fits_bindings = [](const CommandStage& stage) {
    return std::ranges::all_of(stage.dispatches, [](const Dispatch& each) {
      return each.reach.is_unbound || each.addresses.empty();
    });
  };
  try {
    CommandList roomy = plan(Fit::Roomy);
    return std::ranges::all_of(roomy.stages, fits_bindings) ? roomy : plan(Fit::Tight);
  } catch (const KernelsRejected&) {
    return plan(Fit::Tight);
  }
}

}  // namespace

LoadingTurn::LoadingTurn(Turns& turns, const std::string& name) : turn_(turns) {
  if (turn_.answer() == Turns::Answer::Abandoned)
    fail("{}: this process was forked while another thread was compiling the model. Load it again",
         name);
  if (turn_.answer() == Turns::Answer::Nested)
    fail("{}: it cannot be compiled from within its own compiling, as by a signal's handler", name);
}

Placed::Placed(const std::vector<std::shared_ptr<Form>>& forms) {
  const auto number = [](const std::shared_ptr<Allocation>& allocation, Allocations& all,
                         std::vector<int64_t>& sizes) {
    const auto position = std::ranges::find(all, allocation) - all.begin();
    if (position == std::ssize(all)) {
      all.push_back(allocation);
      sizes.push_back(allocation->bytes);
    }
    return static_cast<int>(position);
  };
  for (const std::shared_ptr<Form>& form : forms) {
    if (!form) continue;
    for (Buffer buffer : form->executable().schedule.buffers) {
      if (buffer.arena != Arena::Weights && buffer.arena != Arena::State) continue;
      buffer.allocation =
          buffer.arena == Arena::Weights
              ? number(form->weights()[buffer.allocation], weights, layout.weight_allocations)
              : number(form->states()[buffer.allocation], states, layout.state_allocations);
      layout.add(form->executable().graph, buffer);
    }
  }
}

Form::Form(std::shared_ptr<const Executable> executable, const Placed& placed,
           const std::shared_ptr<Loader>& loader)
    : executable_(std::move(executable)),
      loader_(loader),
      weights_(allocations_of(executable_->schedule.weight_allocations,
                              executable_->schedule.uses_layout ? placed.weights : Allocations())),
      states_(allocations_of(executable_->schedule.state_allocations,
                             executable_->schedule.uses_layout ? placed.states : Allocations())),
      host_results_(executable_->graph.answers()) {
  const Graph& graph = executable_->graph;
  for (const StateSlot& state : graph.states) {
    if (state.unit == Unit::Cpu) host_results_.push_back(state.next);
  }
  read_constants();
  for (const auto& [source, body] : executable_->bodies)
    bodies_[source] = std::make_shared<Form>(body, Placed(), loader);
}

Form::Form(const Form& other, std::shared_ptr<const Executable> executable, Allocations weights,
           const std::vector<bool>& changed)
    : executable_(std::move(executable)),
      loader_(other.loader_),
      weights_(std::move(weights)),
      states_(other.states_),
      bodies_(other.bodies_),
      host_results_(other.host_results_),
      constants_(other.constants_),
      device_(other.device_),
      tiles_(other.tiles_),
      pipelines_(other.pipelines_) {
  std::erase_if(constants_, [&](const auto& entry) { return changed[entry.first]; });
  read_constants();
}

void Form::read_constants() {
  const Graph& graph = executable_->graph;
  try {
    cpu::evaluate(graph, constants_read_by_cpu(graph, host_results_), {}, constants_);
  } catch (const cpu::NodeError& error) {
    fail("{}: {}", describe_ops(*executable_->program, graph[error.node].origin.ops), error.what());
  }
}

std::vector<std::shared_ptr<Form>> replace_weights(const std::vector<std::shared_ptr<Form>>& forms,
                                                   const Replacements& replacements) {
  std::vector<std::vector<bool>> changed;
  std::map<std::shared_ptr<Allocation>, std::set<int64_t>> stale;
  for (const std::shared_ptr<Form>& form : forms) {
    changed.push_back(find_changed_constants(form->executable().graph, replacements));
    for (const Buffer& buffer : form->executable().schedule.buffers) {
      if (buffer.arena == Arena::Weights && changed.back()[buffer.node])
        stale[form->weights()[buffer.allocation]].insert(buffer.offset);
    }
  }
  std::map<std::shared_ptr<Allocation>, std::shared_ptr<Allocation>> successors;
  for (const auto& [old, offsets] : stale) successors[old] = successor_of(old, offsets);

  std::vector<std::shared_ptr<Form>> all;
  for (const std::shared_ptr<Form>& form : forms) {
    std::optional<Executable> next = replace_weights(form->executable(), replacements);
    Allocations weights = form->weights();
    for (std::shared_ptr<Allocation>& allocation : weights) {
      if (successors.contains(allocation)) allocation = successors.at(allocation);
    }
    all.push_back(next ? std::make_shared<Form>(*form,
                                                std::make_shared<Executable>(std::move(*next)),
                                                std::move(weights), changed[all.size()])
                       : nullptr);
  }
  return all;
}

std::optional<std::vector<Tile>> Form::tiles_of(const Executable& part, const Sizes& sizes) const {
  for (const auto& [source, body] : bodies_) {
    if (auto tiles = body->tiles_of(part, sizes)) return tiles;
  }
  if (&part != executable_.get()) return std::nullopt;
  const Sizes bucket = bucket_of(part, sizes);
  const LoadingTurn turn(loader_->turns, part.name);
  return tiles_.contains(bucket) ? tiles_.at(bucket) : tiles_for(part, bucket);
}

Form::Specialization Form::specialize(const std::shared_ptr<vulkan::Device>& device,
                                      const Sizes& sizes, const std::vector<Tile>& tiles, Fit fit,
                                      const std::set<BufferId>& resident) {
  const Executable& executable = *executable_;
  const LoadingTurn turn(loader_->turns, executable.name);
  if (device->is_lost())
    fail<DeviceError>("the device was lost. Reset the model, which opens it again");
  if (std::exchange(device_, device) != device) pipelines_.clear();
  std::pair<Sizes, Running> key{bucket_of(executable, sizes), {}};
  auto& [bucket, running] = key;
  if (!tiles_.contains(bucket)) tiles_.emplace(bucket, tiles_for(executable, bucket));
  Specialization result{plan_within_limits(executable, sizes, fit, resident)};
  for (CommandStage& stage : result.commands.stages) {
    for (Dispatch& dispatch : stage.dispatches) {
      if (executable.program->favours(sizes)) dispatch.reach.sizes = sizes;
      running.emplace_back(dispatch.kernel, dispatch.reach);
    }
  }
  const CompileTiles compile_with = [&](const std::vector<Tile>& chosen) {
    return loader_->pipelines.get(device, executable, chosen, result.commands);
  };
  if (!pipelines_.contains(key)) {
    pipelines_.emplace(key,
                       compile_without_spills(executable, bucket, tiles_.at(bucket), compile_with));
    tiles_.at(bucket) = pipelines_.at(key).tiles;
  }
  const CompiledTiles& usual = pipelines_.at(key);
  result.pipelines = tiles.empty() ? usual.pipelines : compile_with(tiles);
  result.grids = grids_for(executable, tiles.empty() ? usual.tiles : tiles);
  set_grids(result.commands, executable, result.grids, sizes);
  // Only now, so that an executable whose kernels are rejected never packs its weights.
  result.weights = load_weights(device, executable, weights_);
  return result;
}

}  // namespace pumice
