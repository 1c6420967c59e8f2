#include "runtime/residence.h"

#include <algorithm>

#include "backends/cpu/blocks.h"

namespace pumice {
namespace {

// The nodes of which the host needs the elements.
std::set<NodeId> find_host_reads(const Executable& executable, const Residence& residence) {
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  std::set<NodeId> downloads;
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : stage.downloads) downloads.insert(schedule.buffers[id].node);
  }
  std::vector<NodeId> roots = graph.measured;
  for (const Assertion& assertion : graph.assertions) roots.push_back(assertion.holds);
  for (int i = 0; i < std::ssize(graph.outputs); ++i) {
    if (!residence.outputs.contains(i) || !downloads.contains(graph.outputs[i]))
      roots.push_back(graph.outputs[i]);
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

bool share_memory(const DeviceArray& a, const DeviceArray& b) {
  if (a.device() != b.device()) return false;
  return a.device() ? a.span().overlaps(b.span()) : pumice::share_memory(a.outline(), b.outline());
}

}  // namespace

std::set<BufferId> find_resident_buffers(const Executable& executable, const Residence& residence) {
  if (residence == Residence()) return {};
  const Graph& graph = executable.graph;
  const Schedule& schedule = executable.schedule;
  const std::set<NodeId> host_reads = find_host_reads(executable, residence);
  std::set<BufferId> resident;
  for (const Stage& stage : schedule.stages) {
    for (const BufferId id : joined(stage.uploads, stage.downloads)) {
      const Buffer& buffer = schedule.buffers[id];
      const Node& node = graph[buffer.node];
      const auto* input = node.as<prim::Input>();
      const bool stays = input ? residence.inputs.contains(input->position)
                               : std::ranges::count(graph.outputs, buffer.node) != 0 &&
                                     std::ranges::count(stage.downloads, id) != 0;
      // A copy cannot convert.
      if (stays && buffer.type.dtype == node.type.dtype && !host_reads.contains(buffer.node))
        resident.insert(id);
    }
  }
  return resident;
}

ResidentCall::ResidentCall(const Executable& executable, std::shared_ptr<ResultPool> pool,
                           Request request)
    : pool_(std::move(pool)),
      device_(pool_ ? pool_->device().get() : nullptr),
      request_(std::move(request)),
      result_names_(executable.program->output_names) {
  const std::vector<UserInput>& expected = executable.program->inputs;
  for (const auto& input : request_.inputs) {
    const int position = static_cast<int>(arrays_.size());
    const bool is_usable =
        device_ && input->device() == device_ && position < std::ssize(expected) &&
        input->outline().dtype == expected[position].type.dtype && !expected[position].number;
    if (is_usable) residence_.inputs.insert(position);
    arrays_.push_back(is_usable ? input->outline() : input->on_host());
  }
  if (request_.targets.empty()) request_.targets.resize(result_names_.size());
  if (request_.targets.size() != result_names_.size())
    fail("the model gives {} outputs, but got {}", result_names_.size(), request_.targets.size());
  int output = 0;
  for (const auto& target : request_.targets) {
    if (target ? target->device() != nullptr : request_.keeps_results)
      residence_.outputs.insert(output);
    ++output;
  }
  for (const int position : executable.lowered->mutated_inputs) {
    if (residence_.inputs.contains(position)) residence_.outputs.insert(output);
    ++output;
  }
  // A wrong count of inputs gets its own message later.
  if (arrays_.size() == expected.size()) check_targets(executable);
}

void ResidentCall::check_targets(const Executable& executable) const {
  const std::vector<UserInput>& expected = executable.program->inputs;
  DeviceArrays written;
  for (const int position : executable.lowered->mutated_inputs) {
    const DeviceArray& input = *written.emplace_back(request_.inputs[position]);
    if (!input.device()) continue;
    const UserInput& own = expected[position];
    if (!residence_.inputs.contains(position)) {
      fail(
          "the model writes to its input {}, which must be on the host, or be {} on the model's "
          "own device",
          own.name, name_of(own.type.dtype));
    }
    for (int other = 0; other < std::ssize(expected); ++other) {
      if (other != position && share_memory(input, *request_.inputs[other])) {
        fail("the model writes to its input {}, which shares memory with {}. Pass a copy", own.name,
             expected[other].name);
      }
    }
  }
  for (size_t i = 0; i < request_.targets.size(); ++i) {
    const std::shared_ptr<const DeviceArray>& target = request_.targets[i];
    if (!target) continue;
    if (target->device() && target->device() != device_)
      fail("the tensor for the output {} is not on the model's device", result_names_[i]);
    const auto meets = [&](const auto& other) { return share_memory(*target, *other); };
    if (std::ranges::any_of(written, meets) ||
        (!target->device() && overlaps_itself(target->outline()))) {
      fail(
          "the tensor for the output {} shares memory with itself, or with another that is written",
          result_names_[i]);
    }
    written.push_back(target);
  }
}

std::shared_ptr<const DeviceArray> ResidentCall::memory_for(const Executable& executable,
                                                            const Buffer& download,
                                                            const Sizes& sizes) const {
  const Graph& graph = executable.graph;
  const size_t output = std::ranges::find(graph.outputs, download.node) - graph.outputs.begin();
  Array wanted{download.type.dtype, evaluate(download.type.shape, sizes)};
  if (executable.lowered->complex_outputs.contains(output)) wanted = as_complex(wanted);
  if (request_.are_targets_spare && output < request_.targets.size()) {
    const std::shared_ptr<const DeviceArray>& target = request_.targets[output];
    if (target && target->device() && target->outline().dtype == wanted.dtype &&
        target->outline().shape == wanted.shape)
      return target;
  }
  return std::make_shared<DeviceArray>(wanted.dtype, wanted.shape, pool_);
}

void ResidentCall::begin(const Executable& executable, const std::set<BufferId>& resident) {
  resident_ = resident;
  attachments_.clear();
  kept_.clear();
  results_.clear();
  written_.clear();
  device_writes_.clear();
  host_writes_.clear();
  std::set<int> needed_on_host = residence_.inputs;
  for (const BufferId id : resident) {
    const auto* input = executable.graph[executable.schedule.buffers[id].node].as<prim::Input>();
    if (!input) continue;
    attachments_[id] = request_.inputs[input->position]->span();
    needed_on_host.erase(input->position);
  }
  for (const int position : needed_on_host)
    arrays_[position] = request_.inputs[position]->on_host();
}

const vulkan::Attachments& ResidentCall::attach(const Executable& executable, int stage,
                                                const Sizes& sizes) {
  for (const BufferId id : executable.schedule.stages[stage].downloads) {
    if (!resident_.contains(id)) continue;
    const Buffer& buffer = executable.schedule.buffers[id];
    kept_[buffer.node] = memory_for(executable, buffer, sizes);
    attachments_[id] = kept_[buffer.node]->span();
  }
  return attachments_;
}

void ResidentCall::write_later(const std::shared_ptr<const DeviceArray>& target, NodeId id,
                               const Array& value) {
  if (target->device()) {
    using Source = decltype(ResultPool::Write::from);
    device_writes_.push_back(
        {kept_.contains(id) ? Source(kept_.at(id)->span()) : Source(value), target->span()});
    written_.push_back(target);
    return;
  }
  // A result may be a view of an input that an earlier write overwrites.
  const auto is_viewed = [&](const Array& input) { return pumice::share_memory(value, input); };
  host_writes_.emplace_back(target->outline(), std::ranges::any_of(arrays_, is_viewed)
                                                   ? Array::of(cpu::copy_of(value))
                                                   : value);
}

void ResidentCall::add_result(NodeId id, const Array& value, const std::function<Tensor()>& take) {
  std::shared_ptr<const DeviceArray> target = request_.targets[results_.size()];
  if (target &&
      (target->outline().dtype != value.dtype || target->outline().shape != value.shape)) {
    fail("the output {} is {}{}, but its tensor is {}{}", result_names_[results_.size()],
         name_of(value.dtype), value.shape, name_of(target->outline().dtype),
         target->outline().shape);
  }
  // Equal results are one node, but a later call may write to either.
  if (!target && kept_.contains(id) && std::ranges::count(results_, kept_.at(id)) != 0)
    target = std::make_shared<DeviceArray>(value.dtype, value.shape, pool_);
  if (target) {
    if (!kept_.contains(id) || kept_.at(id) != target) write_later(target, id, value);
    results_.push_back(target);
  } else {
    results_.push_back(kept_.contains(id) ? kept_.at(id)
                                          : std::make_shared<DeviceArray>(Array::of(take())));
  }
}

void ResidentCall::add_write(int input, NodeId id, const Array& value) {
  write_later(request_.inputs[input], id, value);
}

void ResidentCall::write_on_device() {
  if (device_writes_.empty()) return;
  pool_->write(device_writes_);
  for (const auto& target : written_) target->forget_download();
}

void ResidentCall::write_on_host() noexcept {
  for (WriteBack& write : host_writes_) write.apply();
}

}  // namespace pumice
