#include "runtime/residence.h"

#include <algorithm>

namespace pumice {
namespace {

// The nodes of which the host needs the elements, even in a call that keeps its results.
std::set<NodeId> find_host_reads(const Executable& executable) {
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  std::set<NodeId> downloads;
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : stage.downloads) downloads.insert(schedule.buffers[id].node);
  }
  std::vector<NodeId> roots = graph.measured;
  for (const Assertion& assertion : graph.assertions) roots.push_back(assertion.holds);
  const size_t results = graph.outputs.size() - executable.lowered->mutated_inputs.size();
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    if (i >= results || !downloads.contains(graph.outputs[i])) roots.push_back(graph.outputs[i]);
  }
  for (const StateSlot& state : graph.states) {
    if (state.unit == Unit::Cpu) roots.push_back(state.next);
  }
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (live[id] && node.computes() && node.origin.unit == Unit::Cpu)
      roots.insert(roots.end(), node.inputs.begin(), node.inputs.end());
  }
  std::set<NodeId> reads;
  for (NodeId id : roots) {
    while (reads.insert(id).second && graph[id].is<prim::View>()) id = graph[id].inputs[0];
  }
  return reads;
}

}  // namespace

std::set<BufferId> find_resident_buffers(const Executable& executable, const Residence& residence) {
  if (residence == Residence()) return {};
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  const std::set<NodeId> host_reads = find_host_reads(executable);
  std::set<BufferId> resident;
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : joined(stage.uploads, stage.downloads)) {
      const Buffer& buffer = schedule.buffers[id];
      const Node& node = graph[buffer.node];
      const auto* input = node.as<prim::Input>();
      const bool stays = input ? residence.inputs.contains(input->position)
                               : residence.keeps_results &&
                                     std::ranges::count(graph.outputs, buffer.node) != 0 &&
                                     std::ranges::count(stage.downloads, id) != 0;
      // A copy cannot convert.
      if (stays && buffer.type.dtype == node.type.dtype && !host_reads.contains(buffer.node))
        resident.insert(id);
    }
  }
  return resident;
}

ResidentCall::ResidentCall(const Executable& executable, std::shared_ptr<ResultPool> pool,
                           DeviceArrays inputs, bool keeps_results)
    : pool_(std::move(pool)),
      device_(pool_ ? pool_->device() : nullptr),
      given_(std::move(inputs)),
      residence_{.keeps_results = keeps_results} {
  const std::vector<UserInput>& expected = executable.program->inputs;
  for (const auto& input : given_) {
    const int position = static_cast<int>(arrays_.size());
    const bool is_usable = input->memory_on(device_) && position < std::ssize(expected) &&
                           input->outline().dtype == expected[position].type.dtype &&
                           !expected[position].number;
    if (is_usable) residence_.inputs.insert(position);
    arrays_.push_back(is_usable ? input->outline() : input->on_host());
  }
  for (const int position : executable.lowered->mutated_inputs) {
    if (position < std::ssize(given_) && given_[position]->is_result()) {
      fail("the model writes to its input {}, and a result that is kept cannot be changed",
           expected[position].name);
    }
  }
}

void ResidentCall::attach(const Executable& executable, const vulkan::Recording* recording,
                          const Sizes& sizes) {
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  attachments_.clear();
  results_.clear();
  std::set<int> needed_on_host = residence_.inputs;
  for (const BufferId id : recording ? recording->resident() : std::set<BufferId>()) {
    const Buffer& buffer = schedule.buffers[id];
    if (const auto* input = graph[buffer.node].as<prim::Input>()) {
      attachments_[id] = given_[input->position]->memory_on(device_);
      needed_on_host.erase(input->position);
    } else {
      const auto result = std::make_shared<DeviceArray>(buffer.type.dtype,
                                                        evaluate(buffer.type.shape, sizes), pool_);
      attachments_[id] = result->memory_on(device_);
      results_[buffer.node] = result;
    }
  }
  for (const int position : needed_on_host) arrays_[position] = given_[position]->on_host();
}

std::shared_ptr<const DeviceArray> ResidentCall::result(NodeId id) const {
  return results_.contains(id) ? results_.at(id) : nullptr;
}

}  // namespace pumice
