#include "runtime/gpu_runner.h"

#include <algorithm>
#include <cstring>

#include "compiler/passes/half_precision.h"

namespace pumice {

GpuRunner::GpuRunner(Form& form, const std::shared_ptr<vulkan::Device>& device,
                     std::vector<vulkan::SharedMemory> states)
    : form_(form),
      executable_(form.executable()),
      schedule_(executable_.schedule),
      device_(device),
      arenas_(device, std::move(states), schedule_.saved_state_bytes, schedule_.fault_bytes) {}

Array GpuRunner::read(BufferId buffer, const Range& range, const Sizes& sizes) const {
  const TensorType& type = schedule_.buffers[buffer].type;
  Array array = Array::allocate(type.dtype, evaluate(type.shape, sizes));
  array.strides = evaluate(type.strides(), sizes);
  vulkan::download(*device_,
                   {&arenas_.memory_of(range), range.offset, static_cast<int64_t>(array.nbytes())},
                   array.data);
  return array;
}

vulkan::Recording& GpuRunner::recording_for(const Sizes& sizes,
                                            const Instrumentation& instrumentation) {
  constexpr size_t kMostRecordings = 32;
  const auto known = std::ranges::find_if(recordings_, [&](const Cached& cached) {
    return cached.sizes == sizes && cached.instrumentation == instrumentation;
  });
  if (known != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, known);
    return *known->recording;
  }

  auto [plan, pipelines, weights] =
      form_.specialize(device_, sizes, instrumentation.tiles, instrumentation.keep_all);
  arenas_.use_weights(std::move(weights));
  std::list<Cached> earlier = std::exchange(recordings_, {});
  if (!arenas_.reserve(plan.activation_allocations,
                       vulkan::Staging(plan, executable_.profile.limits).allocations))
    recordings_ = std::move(earlier);
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  const vulkan::Recording::Request request{
      executable_.profile, pipelines, instrumentation.timing,
      find_resident_buffers(executable_, instrumentation.residence)};
  recordings_.push_front({sizes, instrumentation,
                          std::make_unique<vulkan::Recording>(arenas_, std::move(plan), request)});
  return *recordings_.front().recording;
}

void GpuRunner::check_faults(const vulkan::Recording& recording, int stage) const {
  std::vector<std::pair<const Kernel*, FaultRecord>> faults;
  for (const Dispatch& dispatch : recording.plan().stages[stage].dispatches) {
    const Kernel& kernel = schedule_.kernels[dispatch.kernel];
    if (!kernel.fault_buffer) continue;
    FaultRecord record{};
    std::memcpy(&record, arenas_.faults() + schedule_.buffers[*kernel.fault_buffer].offset,
                sizeof(record));
    if (record.bad_index_id != 0 || record.store_overflowed != 0 || record.operand_overflowed != 0)
      faults.emplace_back(&kernel, record);
  }
  if (faults.empty()) return;

  // An overflow comes first, since it may be what made an index bad.
  std::vector<NodeId> too_large;
  std::set<int> products;
  for (const auto& [kernel, record] : faults) {
    for (const Store& store : kernel->stores) {
      if (store.is_watched && record.store_overflowed != 0)
        too_large.push_back(schedule_.buffers[store.buffer].node);
    }
    if (record.operand_overflowed != 0 && !kernel->watched_operands.empty()) {
      const std::vector<int>& ops = executable_.graph[kernel->anchor].origin.ops;
      products.insert(ops.begin(), ops.end());
    }
  }
  products.merge(passes::products_that_round(executable_.graph, too_large));
  if (!products.empty()) throw HalfOverflow(std::move(products));

  const auto& [kernel, record] = faults.front();
  const auto id = static_cast<size_t>(record.bad_index_id) - 1;
  if (id >= kernel->scalars.size() || kernel->scalars[id].kind != Scalar::Kind::Checked) {
    fail<DeviceError>("the device reported a fault that the kernel of {} cannot have",
                      describe_ops(*executable_.program, kernel->ops));
  }
  fail("{}: index {} is out of range for a size of {}",
       describe_ops(*executable_.program, kernel->scalars[id].ops), record.index, record.extent);
}

void GpuRunner::run_stage(vulkan::Recording& recording, int index, const Sizes& sizes,
                          cpu::Values& values, const vulkan::Attachments& attachments) {
  const Stage& stage = schedule_.stages[index];
  std::vector<NodeId> too_large;
  for (const BufferId id : stage.uploads) {
    const NodeId node = schedule_.buffers[id].node;
    if (!attachments.contains(id) &&
        !write_as(schedule_.buffers[id].type.dtype, values.at(node), recording.host_memory(id)))
      too_large.push_back(node);
  }
  if (!too_large.empty())
    throw HalfOverflow(passes::products_that_round(executable_.graph, too_large));
  if (std::exchange(may_hold_faults_, true)) arenas_.clear_faults();
  try {
    recording.run(index, attachments);
  } catch (const DeviceError& error) {
    if (stage.levels.empty()) throw;
    const auto& ops = [&](const std::vector<int>& level) {
      return schedule_.kernels[level[0]].ops;
    };
    fail<DeviceError>("{}, while running from {} to {}", error.what(),
                      describe_ops(*executable_.program, ops(stage.levels.front())),
                      describe_ops(*executable_.program, ops(stage.levels.back())));
  }
  check_faults(recording, index);
  may_hold_faults_ = false;
  for (const BufferId id : stage.downloads) {
    const Buffer& buffer = schedule_.buffers[id];
    const Extents shape = evaluate(buffer.type.shape, sizes);
    values[buffer.node] = {buffer.type.dtype, shape, row_major_strides(shape),
                           recording.host_memory(id)};
  }
}

}  // namespace pumice
