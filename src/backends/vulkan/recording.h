#pragma once

#include <map>
#include <set>

#include "backends/vulkan/arenas.h"
#include "backends/vulkan/pipeline.h"

namespace pumice::vulkan {

/// By kernel. Null for those that do not run.
using Pipelines = std::vector<std::shared_ptr<const Pipeline>>;

enum class Timing : uint8_t { None, Stages, Kernels };

/// Where each buffer that crosses lies in the staging memory.
struct Staging {
  Staging(const CommandList& plan, const Limits& limits);
  std::map<BufferId, std::pair<size_t, int64_t>> places;  // allocation and offset
  std::vector<int64_t> allocations;                       // their sizes
};

/// For each resident buffer, the memory that it is copied from or to in one run.
using Attachments = std::map<BufferId, Span>;

/// The commands for one set of sizes, recorded once and replayed.
class Recording {
 public:
  struct Request {
    const DeviceProfile& profile;
    const Pipelines& pipelines;
    Timing timing;
    /// Uploads and downloads that do not cross to the host, but have memory attached.
    std::set<BufferId> resident;
  };
  /// `arenas` must have room for `plan`.
  Recording(const Arenas& arenas, CommandList plan, const Request& request);

  const CommandList& plan() const { return plan_; }
  /// Where the host writes an upload, or reads a download.
  std::byte* host_memory(BufferId buffer) const {
    const Span span = staged(buffer);
    return span.memory->data() + span.offset;
  }
  const std::set<BufferId>& resident() const { return resident_; }
  /// What earlier calls did to the state can no longer be taken back.
  void begin_call() { finished_submissions_ = 0; }
  int submissions() const { return commands_.size(); }
  void run(int stage, const Attachments& attachments);
  /// Puts the state back as it was at `begin_call`, however far the stages have got.
  void roll_back();

  struct Interval {
    int kernel;    // -1 for a whole stage, transfers included
    double start;  // in microseconds from the start of the first stage
    double end;
  };
  /// The times of the last run, if it was recorded with any.
  std::vector<Interval> times() const;

 private:
  const Api& vk() const { return arenas_.device().vk(); }
  Span staged(BufferId buffer) const;
  bool make_room(double work, const DeviceProfile& profile);
  void record_stage(int index, const Request& request);
  void record_transfer(const Transfer& transfer, bool is_upload, const DeviceProfile& profile);
  void record_dispatch(const Dispatch& dispatch, const Request& request);
  VkDescriptorSet describe(const Dispatch& dispatch, const Pipeline& pipeline);
  uint32_t write_timestamp();
  void record_attachments(int stage, const Attachments& attachments);
  void copy_saved_states(const Commands& commands, const CommandStage& stage, bool back) const;
  void undo(const Commands& commands, const CommandStage::Undo& log) const;

  struct Measurement {
    int kernel;
    uint32_t start;
    uint32_t end;
  };

  const Arenas& arenas_;
  CommandList plan_;
  Staging staging_;
  Pipelines pipelines_;
  Owned<VkDescriptorPool> descriptors_;
  Owned<VkQueryPool> queries_;
  uint32_t query_count_ = 0;
  std::vector<Measurement> measurements_;
  Commands commands_;
  double pending_work_ = 0;  // in the submission that is being recorded
  std::set<BufferId> resident_;
  struct ResidentCopy {
    int stage;
    bool is_upload;
    BufferId buffer;
    int64_t bytes;
  };
  std::vector<ResidentCopy> resident_copies_;
  std::optional<Commands> attaching_;  // before a stage and after it, recorded for each run
  std::vector<int> first_submission_;  // of each stage, and then their total
  std::vector<int> last_submission_;   // of each kernel
  int finished_submissions_ = 0;
};

}  // namespace pumice::vulkan
