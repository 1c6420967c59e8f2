#include "backends/vulkan/submissions.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/arithmetic.h"

namespace pumice::vulkan {
namespace {

using Kind = Step::Kind;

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

class StageCutter {
 public:
  StageCutter(const Cutting& how, int stage, std::vector<Submission>& all)
      : how_(how), stage_(stage), all_(all) {}

  void cut(const CommandList& plan) {
    // Recording a dispatch takes less than half as long as running one.
    constexpr int kFirstHeadStart = 6;
    constexpr int kHeadStartGrowth = 4;
    const CommandStage& stage = plan.stages[stage_];
    const int count = static_cast<int>(stage.dispatches.size());
    Transfers uploads;
    Transfers downloads;
    for (const Transfer& each : stage.uploads)
      uploads.emplace(is_large(each) ? each.after_dispatches : 0, each);
    for (const Transfer& each : stage.downloads)
      downloads.emplace(is_large(each) ? each.after_dispatches : count, each);

    begin();
    add({Kind::StartStage});
    for (const BufferId id : stage.saved_states)
      pending_work_ += kWorkPerByte * static_cast<double>(plan.buffers[id].bytes);
    int head_start = kFirstHeadStart;
    for (int position = 0;; ++position) {
      if (position == 0 || uploads.contains(position)) {
        if (position > 0) begin();
        add_transfers(uploads, position, Kind::Upload);
        if (has_copies(uploads, position) || !stage.saved_states.empty() || stage.cleared)
          add({Kind::AwaitUploads});
      }
      if (position == count || downloads.contains(position)) {
        if (has_copies(downloads, position)) add({Kind::AwaitResults});
        add_transfers(downloads, position, Kind::Download);
        if (position == count) break;
        begin();
      }
      const Dispatch& dispatch = stage.dispatches[position];
      if (how_.has_head_starts && position >= head_start && 2 * position < count &&
          dispatch.needs_barrier && !all_.back().steps.empty()) {
        all_.back().is_head_start = true;
        head_start = position * kHeadStartGrowth;
        begin();  // A command buffer starts with a barrier.
      } else if (dispatch.needs_barrier || how_.separates_kernels) {
        add({Kind::AwaitKernels});
      }
      add_dispatch(position, dispatch);
    }
    if (how_.ends_apart) begin();
    add({Kind::EndStage});
    all_.back().is_awaited = true;
  }

 private:
  /// By how many dispatches come before them.
  using Transfers = std::multimap<int, Transfer>;

  bool is_large(const Transfer& transfer) const {
    return transfer.bytes >= kLargeTransferBytes && is_staged(transfer);
  }
  bool is_staged(const Transfer& transfer) const {
    return !transfer.is_in_place && !how_.attached.contains(transfer.buffer);
  }
  bool has_copies(const Transfers& transfers, int position) const {
    const auto [first, end] = transfers.equal_range(position);
    return std::any_of(first, end, [&](const auto& each) { return is_staged(each.second); });
  }
  void begin() { all_.push_back({stage_}); }
  void add(const Step& step) {
    all_.back().steps.push_back(step);
    all_.back().has_uploads |= step.kind == Kind::Upload;
    all_.back().has_downloads |= step.kind == Kind::Download;
  }

  // Begins another submission if `work` would take this one too near the watchdog, and says so.
  bool make_room(double work) {
    const bool is_full =
        pending_work_ > 0 && pending_work_ + work > how_.profile.tuning.flops_per_submission;
    if (is_full) {
      all_.back().is_awaited = true;
      begin();
    }
    pending_work_ = is_full ? work : pending_work_ + work;
    return is_full;
  }

  void add_transfers(const Transfers& transfers, int position, Kind kind) {
    bool has_large = false;
    for (auto [at, end] = transfers.equal_range(position); at != end; ++at) {
      const Transfer& transfer = at->second;
      if (how_.attached.contains(transfer.buffer)) {
        make_room(kWorkPerByte * static_cast<double>(transfer.bytes));
        continue;
      }
      const int64_t most = piece_bytes(transfer.bytes, how_.profile);
      for (int64_t done = 0; done < transfer.bytes; done += most) {
        const int64_t bytes = std::min(most, transfer.bytes - done);
        if (!make_room(kWorkPerByte * static_cast<double>(bytes)) && has_large &&
            is_large(transfer))
          begin();
        has_large |= is_large(transfer);
        add({kind, transfer.buffer, done, bytes});
      }
    }
  }

  // A grid is cut where it exceeds the device's limit, or what one submission may hold. With fewer
  // workgroups than cores, a dispatch takes as long as with one for each.
  void add_dispatch(int position, const Dispatch& dispatch) {
    const DeviceProfile& profile = how_.profile;
    const int64_t groups = dispatch.workgroups;
    if (groups == 0) return add({Kind::Dispatch, position});
    const int64_t cores = profile.cores;
    const double group_work = std::max(1.0, dispatch.work / static_cast<double>(groups));
    const int64_t most = std::min(
        std::max<int64_t>(std::llround(profile.tuning.flops_per_submission / group_work), cores),
        profile.limits.workgroups_per_axis);
    for (int64_t first = 0; first < groups; first += most) {
      const int64_t count = std::min(most, groups - first);
      if (!make_room(static_cast<double>(std::max(count, cores)) * group_work) && first > 0)
        add({Kind::AwaitKernels});
      add({Kind::Dispatch, position, first, count});
    }
  }

  const Cutting& how_;
  int stage_;
  std::vector<Submission>& all_;
  double pending_work_ = 0;  // since the last submission that is awaited
};

}  // namespace

std::vector<Submission> cut_into_submissions(const CommandList& plan, const Cutting& how) {
  std::vector<Submission> all;
  for (int index = 0; index < std::ssize(plan.stages); ++index) {
    const CommandStage& stage = plan.stages[index];
    if (!stage.dispatches.empty() || !stage.uploads.empty() || !stage.downloads.empty())
      StageCutter(how, index, all).cut(plan);
  }
  return all;
}

}  // namespace pumice::vulkan
