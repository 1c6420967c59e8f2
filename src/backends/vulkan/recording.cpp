#include "backends/vulkan/recording.h"

#include <algorithm>

#include "backends/vulkan/stream.h"
#include "base/fail.h"
#include "base/progress.h"

namespace pumice::vulkan {

Recording::Recording(const Arenas& arenas, const CommandList& plan, const Request& request,
                     Recording* spare)
    : arenas_(arenas),
      plan_(spare ? std::move(spare->plan_) : CommandList()),
      bound_(request.bound),
      timing_(request.timing),
      times_attached_(timing_ != Timing::None && !request.attached.empty()),
      commands_(spare ? std::move(spare->commands_) : std::make_unique<Commands>(arenas.device())),
      submissions_(
          cut_into_submissions(plan, {request.profile, request.attached, timing_ == Timing::Kernels,
                                      request.is_lazy, times_attached_})),
      attached_copies_(spare ? std::move(spare->attached_copies_) : AttachedCopies()),
      last_submission_(bound_->pipelines.size()) {
  plan_ = plan;
  if (spare) commands_->reset();
  attached_copies_.forget();
  if (timing_ != Timing::None) {
    if (arenas.device().adapter().timestamp_bits == 0)
      fail<DeviceError>("this device has no timestamps");
    const auto count = static_cast<uint32_t>(2 * (bound_->pipelines.size() + plan_.stages.size()));
    queries_ = {*arenas.device(), vk().CreateQueryPool, vk().DestroyQueryPool,
                VkQueryPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                      .queryCount = count},
                "create a query pool"};
  }
  for (int stage = 0; stage <= std::ssize(plan_.stages); ++stage) {
    const auto first = std::ranges::lower_bound(submissions_, stage, {}, &Submission::stage);
    first_submission_.push_back(static_cast<int>(first - submissions_.begin()));
  }
  for (int i = 0; i < std::ssize(submissions_); ++i) {
    for (const Step& step : submissions_[i].steps) {
      if (step.kind == Step::Kind::Dispatch)
        last_submission_[plan_.stages[submissions_[i].stage].dispatches[step.index].kernel] = i;
    }
  }
  while (!request.is_lazy && recorded_ < std::ssize(submissions_)) record_next();
}

void Recording::begin_call() {
  finished_submissions_ = 0;
  if (recorded_ == commands_->size()) return;
  commands_->reset();  // An earlier call failed while it recorded.
  recorded_ = 0;
  query_count_ = 0;
  measurements_.clear();
}

uint32_t Recording::write_timestamp() {
  vk().CmdWriteTimestamp(commands_->current(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, *queries_,
                         query_count_);
  return query_count_++;
}

Span Recording::staged(BufferId buffer) const {
  const Range& range = plan_.buffers[buffer];
  if (!bound_->staging.places.contains(buffer))
    return {&arenas_.memory_of(range), range.offset, range.bytes};
  const auto [allocation, offset] = bound_->staging.places.at(buffer);
  return {&arenas_.staging(allocation), offset, range.bytes};
}

void Recording::record_next() {
  const Submission& submission = submissions_[recorded_];
  commands_->begin();
  for (const Step& step : submission.steps) record_step(step, plan_.stages[submission.stage]);
  if (submission.has_downloads && submission.steps.back().kind != Step::Kind::EndStage)
    commands_->barrier(kTransfer, kHost);
  commands_->end();
  ++recorded_;
}

void Recording::record_step(const Step& step, const CommandStage& stage) {
  switch (step.kind) {
    case Step::Kind::StartStage:
      if (timing_ != Timing::None) {
        const size_t count = 2 + (timing_ == Timing::Kernels ? 2 * stage.dispatches.size() : 0);
        vk().CmdResetQueryPool(commands_->current(), *queries_, query_count_,
                               static_cast<uint32_t>(count));
        stage_start_ = write_timestamp();
      }
      // In the first submission, since `roll_back` counts on them once that has run.
      copy_saved_states(*commands_, stage, false);
      if (stage.cleared) {
        const Range& range = plan_.buffers[*stage.cleared];
        vk().CmdFillBuffer(commands_->current(), *arenas_.memory_of(range), range.offset,
                           range.bytes, 0);
      }
      return;
    case Step::Kind::Upload:
    case Step::Kind::Download: {
      const Range& range = plan_.buffers[step.index];
      Span from = staged(step.index);
      Span to{&arenas_.memory_of(range), range.offset};
      if (from.memory == to.memory) return;
      if (step.kind == Step::Kind::Download) std::swap(from, to);
      return commands_->copy(*from.memory, from.offset + step.first, *to.memory,
                             to.offset + step.first, step.count);
    }
    case Step::Kind::AwaitUploads: return commands_->barrier(kTransfer, kCompute);
    case Step::Kind::Dispatch: return record_dispatch(step, stage.dispatches[step.index]);
    case Step::Kind::AwaitKernels: return commands_->barrier(kCompute, kCompute);
    case Step::Kind::AwaitResults: return commands_->barrier(kCompute, kTransfer);
    case Step::Kind::EndStage:
      commands_->barrier(kCompute | kTransfer, kHost);
      if (timing_ != Timing::None) measurements_.push_back({-1, stage_start_, write_timestamp()});
      return;
  }
}

void Recording::record_dispatch(const Step& step, const Dispatch& dispatch) {
  const bool is_timed = timing_ == Timing::Kernels;
  if (is_timed && step.first == 0) kernel_start_ = write_timestamp();
  std::vector<int32_t> constants = dispatch.push_constants;
  constants[0] = static_cast<int32_t>(step.first);
  for (const Range& range : dispatch.addresses) {
    const VkDeviceAddress address = arenas_.memory_of(range).address() + range.offset;
    constants.insert(constants.end(),
                     {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)});
  }
  const Api& api = vk();
  const Pipeline& pipeline = *bound_->pipelines[dispatch.kernel];
  VkCommandBuffer commands = commands_->current();
  api.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.handle);
  if (!dispatch.reach.is_unbound) {
    api.CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, *pipeline.layout, 0, 1,
                              &bound_->descriptors[dispatch.kernel], 0, nullptr);
  }
  api.CmdPushConstants(commands, *pipeline.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                       static_cast<uint32_t>(constants.size() * sizeof(int32_t)), constants.data());
  if (step.count > 0) api.CmdDispatch(commands, static_cast<uint32_t>(step.count), 1, 1);
  if (is_timed && step.first + step.count == dispatch.workgroups)
    measurements_.push_back({dispatch.kernel, kernel_start_, write_timestamp()});
}

void Recording::for_each_piece(const Submission& submission, Step::Kind kind,
                               const std::function<void(const Piece&)>& visit) const {
  for (const Step& step : submission.steps) {
    if (step.kind == kind)
      visit({step.index, step.first, step.count, host_memory(step.index) + step.first});
  }
}

void Recording::run(int stage, const Attachments& attachments, const Host& host) {
  const int first = first_submission_[stage];
  const int last = first_submission_[stage + 1] - 1;
  if (first > last) return;
  const auto [before, after] = attached_copies_.find_or_record(arenas_, plan_, stage, attachments);
  Stream stream(arenas_.device());
  std::vector<VkCommandBuffer> buffers;
  std::vector<int> fenced;
  if (before) buffers.push_back(before);
  for (int i = first; i <= last; ++i) {
    const Submission& submission = submissions_[i];
    if (i == recorded_) record_next();
    if (submission.has_uploads) {
      for_each_piece(submission, Step::Kind::Upload, host.fill);
      arenas_.flush();
    }
    buffers.push_back((*commands_)[i]);
    if (submission.is_head_start && i + 1 < recorded_) continue;
    if (after && i == last) buffers.insert(buffers.end() - (times_attached_ ? 1 : 0), after);
    const bool has_fence = submission.is_awaited || submission.has_downloads;
    stream.submit(buffers, has_fence ? commands_->fence(fenced.size()) : VK_NULL_HANDLE);
    buffers.clear();
    finished_submissions_ = i + 1;  // by the end of the stream
    if (has_fence) fenced.push_back(i);
    if (!submission.is_awaited) continue;
    confirm();
    for (size_t fence = 0; fence < fenced.size(); ++fence) {
      stream.wait(commands_->fence(fence));
      if (!submissions_[fenced[fence]].has_downloads) continue;
      arenas_.invalidate();
      for_each_piece(submissions_[fenced[fence]], Step::Kind::Download, host.drain);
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
