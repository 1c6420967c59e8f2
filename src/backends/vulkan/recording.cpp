#include "backends/vulkan/recording.h"

#include <algorithm>
#include <cmath>

#include "backends/vulkan/stream.h"
#include "base/arithmetic.h"
#include "base/fail.h"

namespace pumice::vulkan {

namespace {

// One piece is not overlapped, and each costs as much as copying this many bytes.
int64_t piece_bytes(int64_t bytes, const DeviceProfile& profile) {
  constexpr double kOverheadBytes = 1 << 19;
  constexpr int64_t kPage = 4096;
  const int64_t pieces = std::llround(std::sqrt(static_cast<double>(bytes) / kOverheadBytes));
  const double for_watchdog = std::clamp(profile.tuning.flops_per_submission / kWorkPerByte,
                                         double{kLargeTransferBytes}, 0x1p40);
  return round_up(
      std::min(ceil_div(bytes, std::max<int64_t>(pieces, 1)), static_cast<int64_t>(for_watchdog)),
      kPage);
}

}  // namespace

Recording::Recording(const Arenas& arenas, CommandList plan, const Request& request,
                     std::unique_ptr<Recording> spare)
    : arenas_(arenas),
      plan_(std::move(plan)),
      bound_(request.bound),
      commands_(spare ? std::move(spare->commands_) : std::make_unique<Commands>(arenas.device())),
      resident_(request.resident),
      last_submission_(bound_->pipelines.size()) {
  if (spare) commands_->reset();
  if (request.timing != Timing::None) {
    if (arenas.device().adapter().timestamp_bits == 0)
      fail<DeviceError>("this device has no timestamps");
    const auto count = static_cast<uint32_t>(2 * (bound_->pipelines.size() + plan_.stages.size()));
    queries_ = {*arenas.device(), vk().CreateQueryPool, vk().DestroyQueryPool,
                VkQueryPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                      .queryCount = count},
                "create a query pool"};
  }
  for (int stage = 0; stage < std::ssize(plan_.stages); ++stage) {
    first_submission_.push_back(submissions());
    record_stage(stage, request);
  }
  first_submission_.push_back(submissions());
}

uint32_t Recording::write_timestamp() {
  vk().CmdWriteTimestamp(commands_->current(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, *queries_,
                         query_count_);
  return query_count_++;
}

Span Recording::staged(BufferId buffer) const {
  const auto [allocation, offset] = bound_->staging.places.at(buffer);
  return {arenas_.staging()[allocation].get(), offset, plan_.buffers[buffer].bytes};
}

void Recording::begin_submission() {
  if (!submissions_.empty() && !submissions_.back().is_awaited &&
      !submissions_.back().downloads.empty())
    commands_->barrier(kTransfer, kHost);
  commands_->begin();
  submissions_.emplace_back();
}

// Begins another submission if `work` would take this one too near the watchdog, and says so.
bool Recording::make_room(double work, const DeviceProfile& profile) {
  const bool is_full =
      pending_work_ > 0 && pending_work_ + work > profile.tuning.flops_per_submission;
  if (is_full) {
    begin_submission();
    submissions_.end()[-2].is_awaited = true;
  }
  pending_work_ = is_full ? work : pending_work_ + work;
  return is_full;
}

void Recording::record_transfer(int stage, const Transfer& transfer, bool is_upload,
                                const DeviceProfile& profile) {
  if (resident_.contains(transfer.buffer)) {
    make_room(kWorkPerByte * static_cast<double>(transfer.bytes), profile);
    resident_copies_.push_back({stage, is_upload, transfer.buffer, transfer.bytes});
    return;
  }
  const Range& range = plan_.buffers[transfer.buffer];
  const Memory& arena = arenas_.memory_of(range);
  const Span host = staged(transfer.buffer);
  const int64_t most = piece_bytes(transfer.bytes, profile);
  for (int64_t done = 0; done < transfer.bytes; done += most) {
    const int64_t bytes = std::min(most, transfer.bytes - done);
    if (!make_room(kWorkPerByte * static_cast<double>(bytes), profile) && done > 0)
      begin_submission();
    const int64_t on_host = host.offset + done;
    const int64_t in_arena = range.offset + done;
    is_upload ? commands_->copy(*host.memory, on_host, arena, in_arena, bytes)
              : commands_->copy(arena, in_arena, *host.memory, on_host, bytes);
    (is_upload ? submissions_.back().uploads : submissions_.back().downloads)
        .push_back({transfer.buffer, done, bytes, host.memory->data() + on_host});
  }
}

void Recording::record_stage(int index, const Request& request) {
  const CommandStage& stage = plan_.stages[index];
  const std::vector<Dispatch>& dispatches = stage.dispatches;
  if (dispatches.empty() && stage.uploads.empty() && stage.downloads.empty()) return;

  // By how many dispatches come before them.
  const int count = static_cast<int>(dispatches.size());
  const auto is_large = [&](const Transfer& transfer) {
    return transfer.bytes >= kLargeTransferBytes && !resident_.contains(transfer.buffer);
  };
  std::multimap<int, const Transfer*> uploads;
  std::multimap<int, const Transfer*> downloads;
  for (const Transfer& each : stage.uploads)
    uploads.emplace(is_large(each) ? each.after_dispatches : 0, &each);
  for (const Transfer& each : stage.downloads)
    downloads.emplace(is_large(each) ? each.after_dispatches : count, &each);
  const auto record_transfers = [&](int position, bool is_upload) {
    const auto [first, end] = (is_upload ? uploads : downloads).equal_range(position);
    for (auto at = first; at != end; ++at) {
      // The host waits for, or fills, all that a submission has at once.
      if (at != first && is_large(*at->second)) begin_submission();
      record_transfer(index, *at->second, is_upload, request.profile);
    }
  };

  begin_submission();
  pending_work_ = 0;
  Measurement whole{-1};
  if (request.timing != Timing::None) {
    vk().CmdResetQueryPool(commands_->current(), *queries_, query_count_,
                           2 + (request.timing == Timing::Kernels ? 2 * count : 0));
    whole.start = write_timestamp();
  }
  // In the first submission, since `roll_back` counts on them once that has run.
  copy_saved_states(*commands_, stage, false);
  for (const BufferId id : stage.saved_states)
    pending_work_ += kWorkPerByte * static_cast<double>(plan_.buffers[id].bytes);
  if (stage.cleared) {
    const Range& range = plan_.buffers[*stage.cleared];
    vk().CmdFillBuffer(commands_->current(), *arenas_.memory_of(range), range.offset, range.bytes,
                       0);
  }

  for (int position = 0; position <= count; ++position) {
    if (position == 0 || uploads.contains(position)) {
      if (position > 0) begin_submission();
      record_transfers(position, true);
      commands_->barrier(kTransfer, kCompute);
    }
    if (position == count || downloads.contains(position)) {
      commands_->barrier(kCompute, kTransfer);
      record_transfers(position, false);
      if (position == count) break;
      begin_submission();
    }
    const Dispatch& dispatch = dispatches[position];
    if (dispatch.needs_barrier || request.timing == Timing::Kernels)
      commands_->barrier(kCompute, kCompute);
    const uint32_t start = request.timing == Timing::Kernels ? write_timestamp() : 0;
    record_dispatch(dispatch, request.profile);
    last_submission_[dispatch.kernel] = submissions() - 1;
    if (request.timing == Timing::Kernels)
      measurements_.push_back({dispatch.kernel, start, write_timestamp()});
  }

  commands_->barrier(kCompute | kTransfer, kHost);
  if (request.timing != Timing::None) {
    whole.end = write_timestamp();
    measurements_.push_back(whole);
  }
  commands_->end();
  submissions_.back().is_awaited = true;
}

// A grid is cut where it exceeds the device's limit, or what one submission may hold. With fewer
// workgroups than cores, a dispatch takes as long as with one for each.
void Recording::record_dispatch(const Dispatch& dispatch, const DeviceProfile& profile) {
  const Pipeline& pipeline = *bound_->pipelines[dispatch.kernel];
  const int64_t groups = dispatch.workgroups;
  if (groups == 0) return;
  const int64_t cores = profile.cores;
  const double group_work = std::max(1.0, dispatch.work / static_cast<double>(groups));
  const int64_t most = std::min(
      std::max<int64_t>(std::llround(profile.tuning.flops_per_submission / group_work), cores),
      profile.limits.workgroups_per_axis);

  std::vector<int32_t> constants = dispatch.push_constants;
  for (const Range& range : dispatch.addresses) {
    const VkDeviceAddress address = arenas_.memory_of(range).address() + range.offset;
    constants.insert(constants.end(),
                     {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)});
  }
  const Api& api = vk();
  for (int64_t first = 0; first < groups; first += most) {
    const int64_t count = std::min(most, groups - first);
    if (!make_room(static_cast<double>(std::max(count, cores)) * group_work, profile) && first > 0)
      commands_->barrier(kCompute, kCompute);
    constants[0] = static_cast<int32_t>(first);
    VkCommandBuffer commands = commands_->current();
    api.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
    api.CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1,
                              &bound_->descriptors[dispatch.kernel], 0, nullptr);
    api.CmdPushConstants(commands, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                         static_cast<uint32_t>(constants.size() * sizeof(int32_t)),
                         constants.data());
    api.CmdDispatch(commands, static_cast<uint32_t>(count), 1, 1);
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

void Recording::run(int stage, const Attachments& attachments, const Host& host) {
  const int first = first_submission_[stage];
  const int last = first_submission_[stage + 1] - 1;
  if (first > last) return;
  const auto staging = std::span(arenas_.staging()).first(bound_->staging.allocations.size());
  if (!resident_.empty()) record_attachments(stage, attachments);
  Stream stream(arenas_.device());
  std::vector<int> fenced;
  for (int i = first; i <= last; ++i) {
    const Submission& submission = submissions_[i];
    std::ranges::for_each(submission.uploads, std::cref(host.fill));
    if (!submission.uploads.empty()) std::ranges::for_each(staging, &Memory::flush);
    std::vector<VkCommandBuffer> buffers{(*commands_)[i]};
    if (attaching_ && i == first) buffers.insert(buffers.begin(), (*attaching_)[0]);
    if (attaching_ && i == last) buffers.push_back((*attaching_)[1]);
    const bool has_fence = submission.is_awaited || !submission.downloads.empty();
    stream.submit(buffers, has_fence ? commands_->fence(fenced.size()) : VK_NULL_HANDLE);
    finished_submissions_ = i + 1;  // by the end of the stream
    if (has_fence) fenced.push_back(i);
    if (!submission.is_awaited) continue;
    for (size_t fence = 0; fence < fenced.size(); ++fence) {
      stream.wait(commands_->fence(fence));
      const std::vector<Piece>& downloads = submissions_[fenced[fence]].downloads;
      if (!downloads.empty()) std::ranges::for_each(staging, &Memory::invalidate);
      std::ranges::for_each(downloads, std::cref(host.drain));
    }
    fenced.clear();
  }
  arenas_.fetch_faults();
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
