#include "backends/vulkan/recording.h"

#include <algorithm>
#include <cmath>

#include "backends/vulkan/descriptors.h"
#include "base/fail.h"

namespace pumice::vulkan {

Staging::Staging(const CommandList& plan, const Limits& limits) {
  for (const CommandStage& stage : plan.stages) {
    for (const auto* transfers : {&stage.uploads, &stage.downloads}) {
      for (const Transfer& transfer : *transfers) {
        const int64_t bytes = plan.buffers[transfer.buffer].bytes;
        if (allocations.empty() || allocations.back() + bytes > limits.allocation_bytes)
          allocations.push_back(0);
        places[transfer.buffer] = {allocations.size() - 1, allocations.back()};
        allocations.back() += bytes;
      }
    }
  }
}

Recording::Recording(const Arenas& arenas, CommandList plan, const Request& request)
    : arenas_(arenas),
      plan_(std::move(plan)),
      staging_(plan_, request.profile.limits),
      pipelines_(request.pipelines),
      commands_(arenas.device()),
      resident_(request.resident),
      last_submission_(pipelines_.size()) {
  VkDevice device = *arenas.device();
  const auto kernels = static_cast<uint32_t>(pipelines_.size());
  uint32_t bindings = 1;
  for (const CommandStage& stage : plan_.stages) {
    for (const Dispatch& dispatch : stage.dispatches) bindings += dispatch.bindings.size();
  }
  descriptors_ = make_descriptor_pool(arenas.device(), kernels + 1, bindings);
  if (request.timing != Timing::None) {
    if (arenas.device().adapter().timestamp_bits == 0)
      fail<DeviceError>("this device has no timestamps");
    queries_ = {device, vk().CreateQueryPool, vk().DestroyQueryPool,
                VkQueryPoolCreateInfo{
                    .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                    .queryType = VK_QUERY_TYPE_TIMESTAMP,
                    .queryCount = 2 * (kernels + static_cast<uint32_t>(plan_.stages.size()))},
                "create a query pool"};
  }
  for (int stage = 0; stage < std::ssize(plan_.stages); ++stage) {
    first_submission_.push_back(commands_.size());
    record_stage(stage, request);
  }
  first_submission_.push_back(commands_.size());
}

uint32_t Recording::write_timestamp() {
  vk().CmdWriteTimestamp(commands_.current(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, *queries_,
                         query_count_);
  return query_count_++;
}

Span Recording::staged(BufferId buffer) const {
  const auto [allocation, offset] = staging_.places.at(buffer);
  return {arenas_.staging()[allocation].get(), offset, plan_.buffers[buffer].bytes};
}

// Begins another submission if `work` would take this one too near the watchdog, and says so.
bool Recording::make_room(double work, const DeviceProfile& profile) {
  const bool is_full =
      pending_work_ > 0 && pending_work_ + work > profile.tuning.flops_per_submission;
  if (is_full) commands_.begin();
  pending_work_ = is_full ? work : pending_work_ + work;
  return is_full;
}

void Recording::record_transfer(const Transfer& transfer, bool is_upload,
                                const DeviceProfile& profile) {
  const Range& range = plan_.buffers[transfer.buffer];
  const Memory& arena = arenas_.memory_of(range);
  const Span host = staged(transfer.buffer);
  constexpr double kLeastPiece = 1 << 20;
  const double most = std::max(profile.tuning.flops_per_submission / kWorkPerByte, kLeastPiece);
  for (int64_t done = 0; done < transfer.bytes;) {
    const auto left = static_cast<double>(transfer.bytes - done);
    const int64_t bytes = left <= most ? transfer.bytes - done
                                       : static_cast<int64_t>(most) / kVectorBytes * kVectorBytes;
    make_room(kWorkPerByte * static_cast<double>(bytes), profile);
    const int64_t on_host = host.offset + done;
    const int64_t in_arena = range.offset + done;
    is_upload ? commands_.copy(*host.memory, on_host, arena, in_arena, bytes)
              : commands_.copy(arena, in_arena, *host.memory, on_host, bytes);
    done += bytes;
  }
}

void Recording::record_stage(int index, const Request& request) {
  const CommandStage& stage = plan_.stages[index];
  const std::vector<Dispatch>& dispatches = stage.dispatches;
  if (dispatches.empty() && stage.uploads.empty() && stage.downloads.empty()) return;
  const auto record_transfers = [&](const std::vector<Transfer>& transfers, bool is_upload) {
    for (const Transfer& transfer : transfers) {
      if (!resident_.contains(transfer.buffer)) {
        record_transfer(transfer, is_upload, request.profile);
        continue;
      }
      make_room(kWorkPerByte * static_cast<double>(transfer.bytes), request.profile);
      resident_copies_.push_back({index, is_upload, transfer.buffer, transfer.bytes});
    }
  };

  commands_.begin();
  pending_work_ = 0;
  Measurement whole{-1};
  if (request.timing != Timing::None) {
    const size_t count = 2 + (request.timing == Timing::Kernels ? 2 * dispatches.size() : 0);
    vk().CmdResetQueryPool(commands_.current(), *queries_, query_count_,
                           static_cast<uint32_t>(count));
    whole.start = write_timestamp();
  }
  // In the first submission, since `roll_back` counts on them once that has run.
  copy_saved_states(commands_, stage, false);
  for (const BufferId id : stage.saved_states)
    pending_work_ += kWorkPerByte * static_cast<double>(plan_.buffers[id].bytes);
  record_transfers(stage.uploads, true);
  commands_.barrier(kTransfer, kCompute);

  for (const Dispatch& dispatch : dispatches) {
    if (dispatch.needs_barrier || request.timing == Timing::Kernels)
      commands_.barrier(kCompute, kCompute);
    const uint32_t start = request.timing == Timing::Kernels ? write_timestamp() : 0;
    record_dispatch(dispatch, request);
    last_submission_[dispatch.kernel] = commands_.size() - 1;
    if (request.timing == Timing::Kernels)
      measurements_.push_back({dispatch.kernel, start, write_timestamp()});
  }

  commands_.barrier(kCompute, kTransfer);
  record_transfers(stage.downloads, false);
  commands_.barrier(kCompute | kTransfer, kHost);
  if (request.timing != Timing::None) {
    whole.end = write_timestamp();
    measurements_.push_back(whole);
  }
  commands_.end();
}

VkDescriptorSet Recording::describe(const Dispatch& dispatch, const Pipeline& pipeline) {
  std::vector<VkDescriptorBufferInfo> windows;
  for (const Range& range : dispatch.bindings) {
    windows.push_back(
        {*arenas_.memory_of(range), VkDeviceSize(range.offset), VkDeviceSize(range.bytes)});
  }
  return vulkan::describe(arenas_.device(), *descriptors_, pipeline, windows);
}

// A grid is cut where it exceeds the device's limit, or what one submission may hold. With fewer
// workgroups than cores, a dispatch takes as long as with one for each.
void Recording::record_dispatch(const Dispatch& dispatch, const Request& request) {
  const Pipeline* pipeline = pipelines_[dispatch.kernel].get();
  const DeviceProfile& profile = request.profile;
  const int64_t groups = dispatch.workgroups;
  if (groups == 0) return;
  const int64_t cores = profile.cores;
  const double group_work = std::max(1.0, dispatch.work / static_cast<double>(groups));
  const int64_t most = std::min(
      std::max<int64_t>(std::llround(profile.tuning.flops_per_submission / group_work), cores),
      profile.limits.workgroups_per_axis);

  VkDescriptorSet set = describe(dispatch, *pipeline);
  std::vector<int32_t> constants = dispatch.push_constants;
  for (const BufferId id : dispatch.reach.addressed) {
    const Range& range = plan_.buffers[id];
    const VkDeviceAddress address = arenas_.memory_of(range).address() + range.offset;
    constants.insert(constants.end(),
                     {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)});
  }
  for (int64_t first = 0; first < groups; first += most) {
    const int64_t count = std::min(most, groups - first);
    if (!make_room(static_cast<double>(std::max(count, cores)) * group_work, profile) && first > 0)
      commands_.barrier(kCompute, kCompute);
    constants[0] = static_cast<int32_t>(first);
    VkCommandBuffer commands = commands_.current();
    vk().CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline->handle);
    vk().CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline->layout, 0, 1,
                               &set, 0, nullptr);
    vk().CmdPushConstants(commands, *pipeline->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                          static_cast<uint32_t>(constants.size() * sizeof(int32_t)),
                          constants.data());
    vk().CmdDispatch(commands, static_cast<uint32_t>(count), 1, 1);
  }
}

void Recording::record_attachments(int stage, const Attachments& attachments) {
  if (!attaching_) attaching_.emplace(arenas_.device());
  attaching_->reset();
  for (const bool is_upload : {true, false}) {
    attaching_->begin();
    for (const ResidentCopy& copy : resident_copies_) {
      if (copy.stage != stage || copy.is_upload != is_upload) continue;
      const Range& range = plan_.buffers[copy.buffer];
      const Memory& arena = arenas_.memory_of(range);
      const auto& [attached, offset, bytes] = attachments.at(copy.buffer);
      is_upload ? attaching_->copy(*attached, offset, arena, range.offset, copy.bytes)
                : attaching_->copy(arena, range.offset, *attached, offset, copy.bytes);
    }
  }
  attaching_->end();
}

void Recording::run(int stage, const Attachments& attachments) {
  const int first = first_submission_[stage];
  const int last = first_submission_[stage + 1] - 1;
  if (first > last) return;
  const auto staging = std::span(arenas_.staging()).first(staging_.allocations.size());
  for (const auto& memory : staging) memory->flush();
  if (!resident_.empty()) record_attachments(stage, attachments);
  for (int i = first; i <= last; ++i) {
    std::vector<VkCommandBuffer> buffers{commands_[i]};
    if (attaching_ && i == first) buffers.insert(buffers.begin(), (*attaching_)[0]);
    if (attaching_ && i == last) buffers.push_back((*attaching_)[1]);
    commands_.execute(buffers);
    finished_submissions_ = i + 1;
  }
  arenas_.fetch_faults();
  for (const auto& memory : staging) memory->invalidate();
}

std::vector<Recording::Interval> Recording::times() const {
  if (query_count_ == 0) return {};
  std::vector<uint64_t> ticks(query_count_);
  check(vk().GetQueryPoolResults(*arenas_.device(), *queries_, 0, query_count_,
                                 ticks.size() * sizeof(uint64_t), ticks.data(), sizeof(uint64_t),
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "read timestamps");
  const Adapter& adapter = arenas_.device().adapter();
  const uint64_t valid = ~uint64_t{0} >> (64 - adapter.timestamp_bits);
  const auto microseconds = [&](uint32_t query) {
    return static_cast<double>((ticks[query] - ticks[0]) & valid) * adapter.nanoseconds_per_tick /
           1e3;
  };
  std::vector<Interval> intervals;
  for (const auto& [kernel, start, end] : measurements_)
    intervals.push_back({kernel, microseconds(start), microseconds(end)});
  return intervals;
}

}  // namespace pumice::vulkan
