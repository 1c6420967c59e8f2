#include "runtime/session.h"

#include <algorithm>

#include "cpu/blocks.h"
#include "formats/source.h"
#include "ir/progress.h"
#include "runtime/devices.h"
#include "runtime/inputs.h"
#include "runtime/tracy_zones.h"

namespace pumice {

Session::Session(const std::filesystem::path& path, const Options& options) try
    : Session(path, options, choose_adapter(options)) {
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", path.string());
}

Session::Session(const std::filesystem::path& path, const Options& options,
                 const vulkan::Adapter* adapter)
    : Session(std::make_shared<Blueprint>(
                  path, options,
                  adapter ? std::optional(profile_for(*adapter, options)) : std::nullopt),
              adapter) {}

Session::Session(std::shared_ptr<Blueprint> blueprint, const vulkan::Adapter* adapter)
    : shared_blueprint_(std::move(blueprint)),
      blueprint_(*shared_blueprint_),
      observer_(tracy_observer(adapter)) {
  for (const StateSlot& state : blueprint_.lowered().graph.states) states_.push_back(state.initial);
  if (adapter && blueprint_.obstacle().empty()) device_ = vulkan::Device::open(*adapter);
  tracy_zone("load", [&] {
    adopt_compilation();
    prepare(blueprint_.program().example_sizes(), {});
  });
  for (const auto& [source, body] : blueprint_.bodies())
    bodies_[source] = std::make_unique<Session>(body, adapter);
}

void Session::adopt_compilation() {
  if (const std::string obstacle = blueprint_.obstacle(); !obstacle.empty()) throw Error(obstacle);
  require_weights();
  const auto& [graph, schedule] = *blueprint_.compilation();
  input_nodes_.clear();
  state_nodes_.resize(graph.states.size());
  host_results_ = graph.answers();
  for (const StateSlot& state : graph.states) {
    if (state.unit == Unit::Cpu) host_results_.push_back(state.next);
  }

  std::vector<NodeId> read_by_cpu = host_results_;
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<prim::Input>()) input_nodes_.push_back(id);
    if (const auto* state = node.as<prim::State>()) state_nodes_[state->position] = id;
    if (!live[id] || !node.computes() || node.origin.unit != Unit::Cpu) continue;
    read_by_cpu.insert(read_by_cpu.end(), node.inputs.begin(), node.inputs.end());
  }
  for (NodeId& id : read_by_cpu) id = graph.base_of(id);
  calls_read_file_ =
      !blueprint_.bodies().empty() ||
      std::ranges::count(graph.states, Unit::Cpu, &StateSlot::unit) != 0 ||
      std::ranges::any_of(read_by_cpu, [&](NodeId id) { return graph[id].is<prim::Constant>(); });
  std::erase_if(read_by_cpu,
                [&](NodeId id) { return !graph[id].is_constant || graph[id].inputs.empty(); });
  constants_.clear();
  evaluate(read_by_cpu, {}, constants_);

  gpu_.reset();
  if (!schedule.buffers.empty()) gpu_ = std::make_unique<GpuProgram>(blueprint_, device_);
  store_states(states_);
  is_adopted_ = true;
}

void Session::require_weights() const {
  if (const auto& source = blueprint_.program().source) source->require_unchanged();
}

void Session::store_states(const std::vector<Array>& states) {
  const Watcher uninterrupted({});
  states_ = states;
  if (!gpu_ || blueprint_.compilation()->schedule.state_bytes == 0) return;
  // If the device fails half way, the next call starts over from `states_`.
  const bool was_adopted = std::exchange(is_adopted_, false);
  guard_.reset();
  gpu_->write_states(states_);
  guard_ = std::make_unique<StateGuard>(blueprint_, *gpu_, states_);
  is_adopted_ = was_adopted;
}

vulkan::Recording* Session::prepare(const Sizes& sizes, const Instrumentation& instrumentation) {
  if (!is_adopted_) adopt_compilation();  // It failed before.
  while (gpu_) {
    try {
      return &gpu_->recording_for(sizes, instrumentation);
    } catch (const KernelsRejected& rejected) {
      if (!instrumentation.tiles.empty()) throw;
      gpu_->read_states(states_);
      is_adopted_ = false;
      guard_.reset();
      gpu_.reset();
      blueprint_.demote(rejected);
      adopt_compilation();
    }
  }
  return nullptr;
}

void Session::evaluate(std::span<const NodeId> targets, const Sizes& sizes, cpu::Values& values,
                       const cpu::NodeRunner& run_node) const {
  const Graph& graph = blueprint_.compilation()->graph;
  const auto run_body = [&](const Graph& body, const std::vector<Array>& inputs) {
    std::vector<Array> outputs;
    for (const Tensor& output : bodies_.at(&body)->execute(inputs, sizes, {}, {}))
      outputs.push_back(Array::of(output));
    return outputs;
  };
  try {
    cpu::evaluate(graph, targets, sizes, values, run_body, run_node);
  } catch (const cpu::NodeError& error) {
    fail("{}: {}", describe_ops(blueprint_.program(), graph[error.node].origin.ops), error.what());
  }
}

cpu::Values Session::starting_values(std::span<const Array> inputs) {
  cpu::Values values = constants_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DType dtype = blueprint_.compilation()->graph[input_nodes_[i]].type.dtype;
    const bool converts = inputs[i].dtype != dtype;
    if (converts && noted_conversions_.insert(i).second) {
      note(blueprint_.options(), fmt::format("the input {} is {}, and is converted to {}",
                                             blueprint_.program().inputs[i].name,
                                             name_of(inputs[i].dtype), name_of(dtype)));
    }
    values[input_nodes_[i]] = converts ? cpu::dense(inputs[i], dtype) : inputs[i];
  }
  for (size_t i = 0; i < states_.size(); ++i) {
    if (blueprint_.compilation()->graph.states[i].unit == Unit::Cpu)
      values[state_nodes_[i]] = states_[i];
  }
  return values;
}

std::vector<Tensor> Session::run(std::span<const Array> inputs,
                                 const Instrumentation& instrumentation,
                                 const std::function<void(const Inspection&)>& inspect) try {
  const std::scoped_lock lock(mutex_);
  const Sizes sizes = check_inputs(blueprint_.program(), blueprint_.compilation()->graph, inputs);
  if (!has_empty_size(blueprint_.program(), sizes))
    return execute(inputs, sizes, instrumentation, inspect);
  if (inspect) fail("an input is empty, so nothing runs on the GPU");
  return run_empty(inputs);
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", blueprint_.name());
}

DeviceArrays Session::run_resident(const DeviceArrays& inputs, bool keeps_results) try {
  const std::scoped_lock lock(mutex_);
  ResidentCall call(blueprint_, device_.get(), inputs, keeps_results);
  const Sizes sizes =
      check_inputs(blueprint_.program(), blueprint_.compilation()->graph, call.inputs());
  // Enough for a call's results to be made while those of the one before are still held.
  if (device_ && !result_pool_)
    result_pool_ = std::make_shared<ResultPool>(device_, 2 * blueprint_.outputs().size());
  const bool is_empty = has_empty_size(blueprint_.program(), sizes);
  if (is_empty) call.attach(nullptr, sizes, result_pool_);
  const std::vector<Tensor> outputs =
      is_empty ? run_empty(call.inputs())
               : execute(call.inputs(), sizes, {.residence = call.residence()}, {}, &call);
  DeviceArrays results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto kept = call.result(blueprint_.compilation()->graph.outputs[i]);
    results.push_back(kept ? kept : std::make_shared<DeviceArray>(Array::of(outputs[i]), true));
  }
  return results;
} catch (const std::bad_alloc&) {
  fail("{}: out of host memory", blueprint_.name());
}

// Kernels are simplified on the promise that no size is 0, so such a call has a plan of its own.
std::vector<Tensor> Session::run_empty(std::span<const Array> inputs) {
  require_weights();
  if (!for_empty_sizes_) {
    const Options options{.compute_units = ComputeUnits::CpuOnly,
                          .on_note = blueprint_.options().on_note};
    for_empty_sizes_ = std::make_unique<Session>(
        std::make_shared<Blueprint>(blueprint_.name(), allowing_empty_sizes(blueprint_.program()),
                                    options, std::nullopt),
        nullptr);
  }
  if (gpu_ && is_adopted_) gpu_->read_states(states_);
  for_empty_sizes_->set_states(states_);
  std::vector<Tensor> outputs = for_empty_sizes_->run(inputs);
  store_states(for_empty_sizes_->states_);
  return outputs;
}

void Session::run_stages(vulkan::Recording* recording, const Sizes& sizes, cpu::Values& values,
                         CallLog* log, const vulkan::Attachments& attachments) {
  const auto time_node = [log](NodeId id, const auto& job) {
    log->time(CallLog::Work::Node, id, job);
  };
  const cpu::NodeRunner run_node = log ? cpu::NodeRunner(time_node) : nullptr;
  const std::vector<Stage>& stages = blueprint_.compilation()->schedule.stages;
  if (guard_) guard_->begin(sizes, values);
  std::optional<Watcher> uninterrupted;
  if (guard_ && !guard_->can_roll_back()) uninterrupted.emplace(Watcher::Callbacks());
  try {
    for (int stage = 0; stage < std::ssize(stages); ++stage) {
      evaluate(stages[stage].cpu_results, sizes, values, run_node);
      if (!recording) continue;
      const auto run_stage = [&] {
        gpu_->run_stage(*recording, stage, sizes, values, attachments);
      };
      log ? log->time(CallLog::Work::Stage, stage, run_stage) : run_stage();
    }
    evaluate(host_results_, sizes, values, run_node);
    for (const Assertion& assertion : blueprint_.compilation()->graph.assertions) {
      if (*values.at(assertion.holds).as<uint8_t>() == 0)
        fail("{}: {}", describe_ops(blueprint_.program(), assertion.ops), assertion.failure);
    }
  } catch (const DeviceError&) {
    throw;
  } catch (...) {
    uninterrupted.emplace(Watcher::Callbacks());
    if (guard_) guard_->roll_back();
    throw;
  }
  if (guard_) guard_->commit();
}

std::vector<Tensor> Session::execute(std::span<const Array> inputs, const Sizes& sizes,
                                     const Instrumentation& instrumentation,
                                     const std::function<void(const Inspection&)>& inspect,
                                     ResidentCall* resident) {
  Instrumentation how = instrumentation;
  if (how.timing == vulkan::Timing::None) how.timing = observer_.timing;
  vulkan::Recording* recording = prepare(sizes, how);
  if (calls_read_file_) require_weights();
  const Graph& graph = blueprint_.compilation()->graph;
  if (resident) resident->attach(recording, sizes, result_pool_);
  cpu::Values values = starting_values(inputs);
  CallLog log{blueprint_, sizes, recording};
  run_stages(recording, sizes, values, observer_.on_call ? &log : nullptr,
             resident ? resident->attachments() : vulkan::Attachments());
  const Watcher uninterrupted({});  // The state on the GPU has moved on.
  if (observer_.on_call) observer_.on_call(log);
  if (inspect) inspect({sizes, gpu_.get(), recording});

  // Copies, since a result may be a view of an input, of a weight or of staging memory.
  std::vector<Tensor> outputs;
  for (const NodeId id : graph.outputs) {
    const Array& value = values.at(id);
    const bool is_kept = resident && resident->result(id);
    outputs.push_back(is_kept ? Tensor(value.dtype, value.shape, nullptr) : cpu::copy_of(value));
  }
  for (size_t i = 0; i < states_.size(); ++i) {
    if (graph.states[i].unit == Unit::Cpu)
      states_[i] = Array::of(cpu::copy_of(values.at(graph.states[i].next)));
  }
  const std::vector<int>& mutated = blueprint_.lowered().mutated_inputs;
  for (auto position = mutated.rbegin(); position != mutated.rend();
       ++position, outputs.pop_back()) {
    const Array& input = inputs[*position];
    if (input.is_contiguous())
      cpu::convert_into(Array::of(outputs.back()), input.dtype, input.data);
  }
  return outputs;
}

void Session::observe(const Observer& observer) {
  const std::scoped_lock lock(mutex_);
  observer_ = observer;
  for (const auto& [source, body] : bodies_) body->observe(observer);
}

void Session::reset() {
  const std::scoped_lock lock(mutex_);
  std::vector<Array> initial;
  for (const StateSlot& state : blueprint_.lowered().graph.states) initial.push_back(state.initial);
  if (initial.empty()) return;
  require_weights();
  store_states(initial);
}

std::vector<Array> Session::states() {
  const std::scoped_lock lock(mutex_);
  require_weights();
  if (gpu_ && is_adopted_) gpu_->read_states(states_);
  return states_;
}

void Session::set_states(const std::vector<Array>& states) {
  const std::scoped_lock lock(mutex_);
  const auto type_of = [](const Array& array) { return std::tie(array.dtype, array.shape); };
  if (!std::ranges::equal(states, states_, {}, type_of, type_of))
    fail("the saved state does not fit the model");
  store_states(states);
}

}  // namespace pumice
