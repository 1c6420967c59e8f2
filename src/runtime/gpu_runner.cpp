#include "runtime/gpu_runner.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "backends/cpu/blocks.h"
#include "compiler/passes/half_precision.h"
#include "compiler/specialize.h"

namespace pumice {

GpuRunner::GpuRunner(Form& form, const std::shared_ptr<vulkan::Device>& device,
                     std::vector<vulkan::SharedMemory> states)
    : form_(form),
      executable_(form.executable()),
      schedule_(executable_.schedule),
      device_(device),
      arenas_(device, std::move(states), schedule_.saved_state_bytes, schedule_.fault_bytes),
      expected_(executable_) {}

Array GpuRunner::read(BufferId buffer, const Sizes& sizes) const {
  const Range& range = in_use_.back()->plan().buffers[buffer];
  const TensorType& type = schedule_.buffers[buffer].type;
  Array array = Array::allocate(type.dtype, evaluate(type.shape, sizes));
  array.strides = evaluate(type.strides(), sizes);
  if (array.size() == 0) return array;
  vulkan::download(*device_,
                   {&arenas_.memory_of(range), range.offset, static_cast<int64_t>(array.nbytes())},
                   array.data);
  return array;
}

GpuRunner::Arrangement& GpuRunner::arrange(const Sizes& sizes,
                                           const Instrumentation& instrumentation) {
  constexpr size_t kMostArrangements = 32;
  const Sizes bucket = bucket_of(executable_, sizes);
  const bool is_favoured = executable_.program->favours(sizes);
  for (auto known = arrangements_.begin(); known != arrangements_.end() && !is_favoured; ++known) {
    if (known->bucket != bucket || known->instrumentation != instrumentation || !known->resizer)
      continue;
    // Where sizes are measured, each stage is resized before it is recorded.
    if ((!executable_.graph.measured.empty() && known->fitted == sizes) ||
        known->resizer->resize(known->plan, sizes)) {
      known->fitted = sizes;
      arrangements_.splice(arrangements_.begin(), arrangements_, known);
      return *known;
    }
  }

  const Fit usual = sizes == executable_.program->example_sizes() ? Fit::Tight : Fit::Roomy;
  auto [plan, grids, pipelines, weights] =
      form_.specialize(device_, sizes, instrumentation.tiles,
                       instrumentation.keep_all ? Fit::KeepAll : usual, resident());
  arenas_.use_weights(std::move(weights));
  vulkan::Staging staging(plan, executable_.profile.limits);
  // Memory that has moved, or has failed to, leaves them all void.
  std::pair earlier(std::exchange(arrangements_, {}), std::exchange(recordings_, {}));
  if (!arenas_.reserve(plan, staging.allocations))
    std::tie(arrangements_, recordings_) = std::move(earlier);
  if (arrangements_.size() == kMostArrangements) arrangements_.pop_back();
  auto bound =
      std::make_shared<vulkan::BoundPlan>(arenas_, plan, std::move(staging), std::move(pipelines));
  std::optional<Resizer> resizer;
  if (!sizes.empty() && !is_favoured) resizer.emplace(plan, schedule_, std::move(grids));
  arrangements_.push_front(
      {bucket, instrumentation, std::move(plan), std::move(resizer), std::move(bound), sizes});
  return arrangements_.front();
}

void GpuRunner::compile_buckets() {
  for (const Sizes& sizes : sizes_to_compile(executable_)) {
    try {
      form_.specialize(device_, sizes, {}, Fit::Tight);
    } catch (const KernelsRejected&) {  // NOLINT(bugprone-empty-catch): a call gets a plainer form
    }
  }
}

void GpuRunner::arrange_for_expected(const Sizes& sizes) {
  try {
    arrange(planned_ = expected_.for_call(sizes), *how_);
  } catch (KernelsRejected& rejected) {
    if (expected_.tighten()) return arrange_for_expected(sizes);
    expected_.forget();
    rejected.measured_at = planned_;
    throw;
  } catch (const Error&) {
    expected_.forget();  // or the next call would ask for as much memory again
    throw;
  }
}

void GpuRunner::take_result_memory(int stage, const Sizes& sizes) {
  // Each import is pinned, and is one of the few thousand allocations that some drivers allow.
  const size_t most_importing = executable_.profile.features.imported_memory ? 8 : 0;
  for (const BufferId id : schedule_.stages[stage].downloads) {
    const int64_t bytes = schedule_.buffers[id].type.nbytes_at(sizes);
    if (bytes < ResultMemory::kLeastBytes || resident().contains(id)) continue;
    if (importing_.size() < most_importing) importing_.insert(id);
    results_[id] =
        result_memory_[id].take(bytes, importing_.contains(id) ? device_.get() : nullptr);
  }
}

std::set<BufferId> GpuRunner::attached_buffers() const {
  std::set<BufferId> all = resident();
  for (const auto& [id, loan] : results_) {
    if (loan.imported) all.insert(id);
  }
  return all;
}

std::shared_ptr<vulkan::Recording> GpuRunner::find_recording(const Cached& key) {
  const auto known = std::ranges::find_if(recordings_, [&](const Cached& cached) {
    return cached.part == key.part && cached.sizes == key.sizes &&
           cached.attached == key.attached && cached.instrumentation == key.instrumentation;
  });
  if (known == recordings_.end()) return nullptr;
  recordings_.splice(recordings_.begin(), recordings_, known);
  return known->recording;
}

// For the first arrangement, which `arrange` has just given.
std::shared_ptr<vulkan::Recording> GpuRunner::record(Cached key, const CommandList& plan) {
  constexpr size_t kMostRecordings = 32;
  std::shared_ptr<vulkan::Recording> spare;
  // More than a call uses, so the oldest is not one of those.
  if (recordings_.size() >= kMostRecordings + (key.part.second ? schedule_.stages.size() : 0)) {
    spare = std::move(recordings_.back().recording);
    recordings_.pop_back();
  }
  const vulkan::Recording::Request request{
      executable_.profile, arrangements_.front().bound, how_->timing, key.attached,
      how_->timing == vulkan::Timing::None && key.sizes != executable_.program->example_sizes()};
  key.recording = std::make_shared<vulkan::Recording>(arenas_, plan, request, spare.get());
  return recordings_.emplace_front(std::move(key)).recording;
}

std::shared_ptr<vulkan::Recording> GpuRunner::whole_recording(const Sizes& sizes) {
  const Cached key{planned_ = sizes, *how_, {}, attached_buffers()};
  if (auto known = find_recording(key)) return known;
  return record(key, arrange(sizes, *how_).plan);
}

std::shared_ptr<vulkan::Recording> GpuRunner::stage_recording(int stage, const Sizes& sizes) {
  if (stage == 0) arrange_for_expected(sizes);
  Arrangement& arrangement = arrangements_.front();
  take_result_memory(stage, sizes);
  const Cached key{sizes, *how_, {stage, arrangement.bound.get()}, attached_buffers()};
  if (auto known = find_recording(key)) return known;
  if (!arrangement.resizer.value().resize(arrangement.plan, stage, sizes)) {
    expected_.grow(sizes, stage);
    throw OutOfRoom();
  }
  CommandList part{arrangement.plan.buffers, std::vector<CommandStage>(stage)};
  part.stages.push_back(arrangement.plan.stages[stage]);
  return record(key, part);
}

void GpuRunner::prepare(const Sizes& sizes) {
  static const Instrumentation plain;
  begin_call(sizes, plain);
  if (in_use_.empty()) arrange(planned_ = executable_.graph.with_measured(sizes), plain);
}

void GpuRunner::begin_call(const Sizes& sizes, const Instrumentation& instrumentation) {
  in_use_.clear();
  results_.clear();
  how_ = &instrumentation;
  if (resident_.first != how_->residence)
    resident_ = {how_->residence, find_resident_buffers(executable_, how_->residence)};
  if (!executable_.graph.measured.empty()) return;
  for (int stage = 0; stage < std::ssize(schedule_.stages); ++stage)
    take_result_memory(stage, sizes);
  in_use_.emplace_back(whole_recording(sizes))->begin_call();
}

void GpuRunner::roll_back() {
  for (const auto& recording : std::views::reverse(in_use_)) recording->roll_back();
}

std::vector<vulkan::Recording::Interval> GpuRunner::times() const {
  std::vector<vulkan::Recording::Interval> all;
  for (const auto& recording : in_use_) all = joined(std::move(all), recording->times());
  return all;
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

void GpuRunner::run_stage(int index, const Sizes& sizes, cpu::Values& values,
                          vulkan::Attachments attachments) {
  if (!executable_.graph.measured.empty())
    in_use_.emplace_back(stage_recording(index, sizes))->begin_call();
  vulkan::Recording& recording = *in_use_.back();
  const Stage& stage = schedule_.stages[index];
  for (const BufferId id : stage.downloads) {
    const Buffer& buffer = schedule_.buffers[id];
    const Extents shape = evaluate(buffer.type.shape, sizes);
    Array& value = values[buffer.node] = {buffer.type.dtype, shape, row_major_strides(shape),
                                          recording.host_memory(id)};
    if (!results_.contains(id)) continue;
    const auto [memory, imported] = std::move(results_.extract(id).mapped());
    value.data = memory.data.data();
    value.owner = memory.owner;
    if (imported) attachments[id] = {imported, 0, imported->bytes()};
  }
  const auto fill = [&](const vulkan::Piece& piece) {
    const Buffer& buffer = schedule_.buffers[piece.buffer];
    const auto width = static_cast<int64_t>(size_of(buffer.type.dtype));
    if (!write_as(buffer.type.dtype, values.at(buffer.node), piece.data,
                  cpu::Part{piece.offset / width, piece.bytes / width}))
      throw HalfOverflow(passes::products_that_round(executable_.graph, {buffer.node}));
  };
  const auto drain = [&](const vulkan::Piece& piece) {
    const Array& value = values.at(schedule_.buffers[piece.buffer].node);
    if (value.owner) cpu::copy_bytes(piece.data, piece.bytes, value.data + piece.offset);
  };
  if (std::exchange(may_hold_faults_, true)) arenas_.clear_faults();
  try {
    recording.run(index, attachments, {std::cref(fill), std::cref(drain)});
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
}

}  // namespace pumice
