#include "backends/vulkan/recording.h"

#include <algorithm>
#include <cmath>

#include "backends/vulkan/descriptors.h"
#include "base/fail.h"

namespace pumice::vulkan {

Staging::Staging(const CommandList& plan) {
  for (const CommandStage& stage : plan.stages) {
    for (const auto* transfers : {&stage.uploads, &stage.downloads}) {
      for (const Transfer& transfer : *transfers)
        offsets[transfer.buffer] =
            std::exchange(bytes, bytes + plan.buffers[transfer.buffer].bytes);
    }
  }
}

Recording::Recording(const Arenas& arenas, CommandList plan, const Request& request)
    : arenas_(arenas),
      plan_(std::move(plan)),
      staging_(plan_),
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

void Recording::record_stage(int index, const Request& request) {
  const CommandStage& stage = plan_.stages[index];
  const std::vector<Dispatch>& dispatches = stage.dispatches;
  if (dispatches.empty() && stage.uploads.empty() && stage.downloads.empty()) return;
  const auto is_deferred = [&](BufferId id, int64_t bytes, bool is_upload) {
    if (resident_.contains(id)) resident_copies_.push_back({index, is_upload, id, bytes});
    return resident_.contains(id);
  };

  commands_.begin();
  Measurement whole{-1};
  if (request.timing != Timing::None) {
    const size_t count = 2 + (request.timing == Timing::Kernels ? 2 * dispatches.size() : 0);
    vk().CmdResetQueryPool(commands_.current(), *queries_, query_count_,
                           static_cast<uint32_t>(count));
    whole.start = write_timestamp();
  }
  for (const auto& [id, bytes] : stage.uploads) {
    if (is_deferred(id, bytes, true)) continue;
    const Range& range = plan_.buffers[id];
    commands_.copy(arenas_.staging(), staging_.offsets.at(id), arenas_.memory_of(range),
                   range.offset, bytes);
  }
  copy_saved_states(commands_, stage, false);
  commands_.barrier(kTransfer, kCompute);

  double pending_flops = 0;
  for (const Dispatch& dispatch : dispatches) {
    if (dispatch.needs_barrier || request.timing == Timing::Kernels)
      commands_.barrier(kCompute, kCompute);
    const uint32_t start = request.timing == Timing::Kernels ? write_timestamp() : 0;
    record_dispatch(dispatch, request, pending_flops);
    last_submission_[dispatch.kernel] = commands_.size() - 1;
    if (request.timing == Timing::Kernels)
      measurements_.push_back({dispatch.kernel, start, write_timestamp()});
  }

  commands_.barrier(kCompute, kTransfer);
  for (const auto& [id, bytes] : stage.downloads) {
    if (is_deferred(id, bytes, false)) continue;
    const Range& range = plan_.buffers[id];
    commands_.copy(arenas_.memory_of(range), range.offset, arenas_.staging(),
                   staging_.offsets.at(id), bytes);
  }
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

// A grid is cut where it exceeds the device's limit, or what one submission may hold.
void Recording::record_dispatch(const Dispatch& dispatch, const Request& request,
                                double& pending_flops) {
  const Pipeline* pipeline = pipelines_[dispatch.kernel].get();
  const int64_t groups = dispatch.workgroups;
  if (groups == 0) return;
  const double budget = request.profile.tuning.flops_per_submission;
  const double group_flops = std::max(1.0, dispatch.flops / static_cast<double>(groups));
  const int64_t most = std::clamp<int64_t>(std::llround(budget / group_flops), 1,
                                           request.profile.limits.workgroups_per_axis);

  VkDescriptorSet set = describe(dispatch, *pipeline);
  std::vector<int32_t> constants = dispatch.push_constants;
  for (int64_t first = 0; first < groups; first += most) {
    const int64_t count = std::min(most, groups - first);
    const double flops = static_cast<double>(count) * group_flops;
    if (pending_flops > 0 && pending_flops + flops > budget) {
      commands_.begin();
      pending_flops = 0;
    } else if (first > 0) {
      commands_.barrier(kCompute, kCompute);
    }
    pending_flops += flops;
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
  arenas_.staging().flush();
  if (!resident_.empty()) record_attachments(stage, attachments);
  for (int i = first; i <= last; ++i) {
    std::vector<VkCommandBuffer> buffers{commands_[i]};
    if (attaching_ && i == first) buffers.insert(buffers.begin(), (*attaching_)[0]);
    if (attaching_ && i == last) buffers.push_back((*attaching_)[1]);
    commands_.execute(buffers);
    finished_submissions_ = i + 1;
  }
  arenas_.fetch_faults();
  arenas_.staging().invalidate();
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
