#include "runtime/runner.h"

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "base/progress.h"
#include "runtime/written_inputs.h"

namespace pumice {

Runner::Runner(std::shared_ptr<Form> form, const std::shared_ptr<vulkan::Device>& device,
               States& states)
    : form_(std::move(form)),
      executable_(form_->executable()),
      graph_(executable_.graph),
      states_(states),
      state_nodes_(graph_.states.size()),
      journal_(graph_) {
  for (NodeId id = 0; id < graph_.size(); ++id) {
    if (graph_[id].is<prim::Input>()) input_nodes_.push_back(id);
    if (const auto* state = graph_[id].as<prim::State>()) state_nodes_[state->position] = id;
  }
  std::vector<vulkan::SharedMemory> memories;
  for (const auto& allocation : form_->states()) memories.push_back(states.memory_for(allocation));
  for (const StateSlot& state : graph_.states)
    places_.emplace_back(&states.slot_for(state.initial), States::Place());
  for (const Buffer& buffer : executable_.schedule.buffers) {
    if (buffer.arena == Arena::State)
      places_[graph_[buffer.node].as<prim::State>()->position].second = {
          memories[buffer.allocation], buffer.offset};
  }
  for (const Stage& stage : executable_.schedule.stages) {
    for (const BufferId id : stage.downloads)
      downloads_.insert(executable_.schedule.buffers[id].node);
  }
  if (!executable_.schedule.buffers.empty())
    gpu_ = std::make_unique<GpuRunner>(*form_, device, std::move(memories));
  for (const auto& [source, body] : form_->bodies())
    bodies_[source] = std::make_unique<Runner>(body, device, states);
}

void Runner::prepare(const Sizes& sizes) {
  if (gpu_) gpu_->prepare(sizes);
  if (gpu_ && executable_.options.buckets == Buckets::Ahead) gpu_->compile_buckets();
  for (const auto& [source, body] : bodies_) body->prepare(sizes);
}

// Unless all of this is done, the state is neither the old one nor the new.
void Runner::take_back(const std::function<void()>& afterwards) {
  const Watcher uninterrupted({});
  const bool was_lost = states_.is_lost;
  states_.is_lost = true;
  journal_.reverse();
  if (gpu_) gpu_->roll_back();
  afterwards();
  states_.is_lost = was_lost;
}

void Runner::look_back(const std::function<void()>& look) {
  States::Wanted on_device = places_;
  std::erase_if(on_device, [](const auto& entry) { return !entry.second.memory; });
  std::vector<Array> now;
  for (const auto& [slot, place] : on_device) now.push_back(states_.read(*slot));
  take_back([&] {
    look();
    journal_.reverse();
    if (gpu_) states_.write_in_place(on_device, now);
  });
}

void Runner::give_up_state() {
  for (const auto& [slot, place] : places_) {
    if (place.memory && slot->place == place) states_.move_to_host(*slot);
  }
}

void Runner::evaluate(std::span<const NodeId> targets, const Sizes& sizes, cpu::Values& values,
                      const Observer& observer, const cpu::NodeRunner& run_node) {
  const auto run_body = [&](const Graph& body, const std::vector<Array>& inputs) {
    std::vector<Array> outputs;
    for (const Tensor& output : bodies_.at(&body)->run({inputs, sizes, {}, observer}))
      outputs.push_back(Array::of(output));
    return outputs;
  };
  try {
    cpu::evaluate(graph_, targets, sizes, values, run_body, run_node, &journal_);
  } catch (const cpu::NodeError& error) {
    // A size that is measured is the host's own work, for the op that counted.
    NodeId blamed = error.node;
    while (graph_[blamed].origin.ops.empty() && !graph_[blamed].inputs.empty())
      blamed = graph_[blamed].inputs[0];
    const std::vector<int>& ops = graph_[blamed].origin.ops;
    fail("{}: {}", ops.empty() ? executable_.name : describe_ops(*executable_.program, ops),
         error.what());
  }
}

cpu::Values Runner::starting_values(const Call& call) const {
  const std::span<const Array> inputs = call.inputs;
  cpu::Values values = form_->constants();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DType dtype = graph_[input_nodes_[i]].type.dtype;
    const Array given = as_real(inputs[i]);
    values[input_nodes_[i]] = given.dtype == dtype ? given : cpu::dense(given, dtype);
  }
  if (call.key) values[input_nodes_.back()] = *call.key;
  // What the call changes in these is told by comparing, while others may write to the original.
  for (const int position : executable_.lowered->mutated_inputs) {
    Array& value = values.at(input_nodes_[position]);
    if (!call.has_on_device(position) && value.data == inputs[position].data)
      value = Array::of(cpu::copy_of(value));
  }
  for (size_t i = 0; i < places_.size(); ++i) {
    if (graph_.states[i].unit != Unit::Cpu) continue;
    States::Slot& slot = *places_[i].first;
    if (journal_.may_overwrite(state_nodes_[i]) && !slot.is_private) {
      slot.value = Array::of(cpu::copy_of(slot.value.value()));
      slot.is_private = true;
    }
    values[state_nodes_[i]] = as_real(slot.value.value());
  }
  return values;
}

Sizes Runner::run_stages(const Call& call, cpu::Values& values) {
  Sizes sizes = call.sizes;
  const bool is_logged = static_cast<bool>(call.observer.on_call);
  CallLog log{executable_, sizes, gpu_.get()};
  const auto time_node = [&](NodeId id, const auto& job) {
    log.time(CallLog::Work::Node, id, job);
  };
  const cpu::NodeRunner run_node = is_logged ? cpu::NodeRunner(time_node) : nullptr;
  const std::vector<Stage>& stages = executable_.schedule.stages;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    evaluate(stages[stage].cpu_results, call.sizes, values, call.observer, run_node);
    if (!graph_.measured.empty()) sizes = cpu::with_known_measures(graph_, sizes, values);
    if (!gpu_) continue;
    const auto run_stage = [&] {
      gpu_->run_stage(
          stage, sizes, values,
          call.resident ? call.resident->attach(executable_, stage, sizes) : vulkan::Attachments());
    };
    is_logged ? log.time(CallLog::Work::Stage, stage, run_stage) : run_stage();
  }
  evaluate(form_->host_results(), call.sizes, values, call.observer, run_node);
  for (const Assertion& assertion : graph_.assertions) {
    if (*values.at(assertion.holds).as<uint8_t>() == 0)
      fail("{}: {}", describe_ops(*executable_.program, assertion.ops), assertion.failure);
  }
  if (is_logged) call.observer.on_call(log);
  return sizes;
}

std::vector<Tensor> Runner::run_and_commit(const Call& call) {
  if (call.resident)
    call.resident->begin(executable_, gpu_ ? gpu_->resident() : std::set<BufferId>());
  cpu::Values values = starting_values(call);
  const Sizes sizes = run_stages(call, values);
  if (call.inspect) call.inspect({executable_, sizes, gpu_.get()});

  // A result may be a view of an input, of a weight or of staging memory. Only a download that has
  // memory of its own needs no copy, and only once.
  std::set<NodeId> taken;
  const auto value_of = [&](size_t output) {
    const Array& value = values.at(graph_.outputs[output]);
    return executable_.lowered->complex_outputs.contains(output) ? as_complex(cpu::dense(value))
                                                                 : value;
  };
  const auto take = [&](NodeId id, const Array& value) {
    return downloads_.contains(id) && value.owner && taken.insert(id).second
               ? Tensor(value.dtype, value.shape, value.data, value.owner)
               : cpu::copy_of(value);
  };
  const std::vector<int>& written = executable_.lowered->mutated_inputs;
  const size_t results = graph_.outputs.size() - written.size();
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < results; ++i) {
    const NodeId id = graph_.outputs[i];
    const Array value = value_of(i);
    call.resident ? call.resident->add_result(id, value, [&] { return take(id, value); })
                  : outputs.push_back(take(id, value));
  }
  std::vector<WriteBack> writes;
  for (size_t i = 0; i < written.size(); ++i) {
    const int position = written[i];
    const NodeId next = graph_.outputs[results + i];
    if (call.has_on_device(position)) {
      call.resident->add_write(position, next, value_of(results + i));
    } else {
      writes.emplace_back(as_real(call.inputs[position]), values.at(input_nodes_[position]),
                          values.at(next));
    }
  }
  std::vector<std::pair<size_t, Array>> next_states;
  for (size_t i = 0; i < places_.size(); ++i) {
    const StateSlot& state = graph_.states[i];
    if (state.unit != Unit::Cpu || state.next == state_nodes_[i]) continue;
    const bool is_in_place = graph_[state.next].is<prim::Scatter>() &&
                             values.at(state.next).data == places_[i].first->value.value().data;
    if (is_in_place) continue;
    const Array next = Array::of(cpu::copy_of(values.at(state.next)));
    next_states.emplace_back(i, is_complex(state.initial.dtype) ? as_complex(next) : next);
  }
  if (call.deliver) call.deliver(outputs);
  if (states_.is_lost) fail<DeviceError>("the device failed while the state was being read");
  if (call.resident) call.resident->write_on_device();

  // The commit: nothing from here on can fail. What is written in place has moved on already.
  journal_.clear();
  for (auto& [position, next] : next_states) {
    places_[position].first->value = std::move(next);
    places_[position].first->is_private = true;
  }
  for (WriteBack& write : writes) write.apply();
  if (call.resident) call.resident->write_on_host();
  return outputs;
}

std::vector<Tensor> Runner::run(const Call& call) {
  Instrumentation how = call.instrumentation;
  if (how.timing == vulkan::Timing::None) how.timing = call.observer.timing;
  if (gpu_) gpu_->begin_call(call.sizes, how);
  take_state();
  is_in_call_ = true;
  const auto end_call = [](Runner* self) { self->is_in_call_ = false; };
  const std::unique_ptr<Runner, decltype(end_call)> at_exit(this);
  for (;; gpu_->begin_call(call.sizes, how)) {
    journal_.clear();
    try {
      return run_and_commit(call);
    } catch (const OutOfRoom&) {
      take_back([] {});
    } catch (...) {
      take_back([] {});
      throw;
    }
  }
}

}  // namespace pumice
