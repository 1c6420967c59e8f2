#pragma once

#include <map>
#include <set>

#include "backends/vulkan/attached_copies.h"
#include "backends/vulkan/bound_plan.h"
#include "backends/vulkan/submissions.h"

namespace pumice::vulkan {

enum class Timing : uint8_t { None, Stages, Kernels };

/// A part of a transfer, in staging memory.
struct Piece {
  BufferId buffer;
  int64_t offset;  // in the buffer
  int64_t bytes;
  std::byte* data;
};

/// The commands for one set of sizes, recorded once and replayed.
class Recording {
 public:
  struct Request {
    const DeviceProfile& profile;
    /// For the plan, or for one that it was resized from.
    std::shared_ptr<const BoundPlan> bound;
    Timing timing;
    /// Uploads and downloads that do not go through staging memory, but have memory attached.
    std::set<BufferId> attached;
    /// Whether the first run records it, while what comes before is under way.
    bool is_lazy = false;
  };
  /// It takes over the memory and command buffers of `spare`, if there is one: making them is slow.
  Recording(const Arenas& arenas, const CommandList& plan, const Request& request,
            Recording* spare = nullptr);

  const CommandList& plan() const { return plan_; }
  /// Where a download lies, until the next run.
  std::byte* host_memory(BufferId buffer) const {
    const Span span = staged(buffer);
    return span.memory->data() + span.offset;
  }
  /// What earlier calls did to the state can no longer be taken back.
  void begin_call();
  const std::vector<Submission>& submissions() const { return submissions_; }

  /// The host's side of a stage's transfers.
  struct Host {
    std::function<void(const Piece&)> fill;
    std::function<void(const Piece&)> drain;
  };
  void run(int stage, const Attachments& attachments, const Host& host);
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
  void record_next();
  void record_step(const Step& step, const CommandStage& stage);
  void record_dispatch(const Step& step, const Dispatch& dispatch);
  void for_each_piece(const Submission& submission, Step::Kind kind,
                      const std::function<void(const Piece&)>& visit) const;
  uint32_t write_timestamp();
  void copy_saved_states(const Commands& commands, const CommandStage& stage, bool back) const;
  void undo(const Commands& commands, const CommandStage::Undo& log) const;

  struct Measurement {
    int kernel;
    uint32_t start;
    uint32_t end;
  };

  const Arenas& arenas_;
  CommandList plan_;
  std::shared_ptr<const BoundPlan> bound_;
  Timing timing_;
  bool times_attached_;
  Owned<VkQueryPool> queries_;
  uint32_t query_count_ = 0;
  uint32_t stage_start_ = 0;  // its query
  uint32_t kernel_start_ = 0;
  std::vector<Measurement> measurements_;
  std::unique_ptr<Commands> commands_;
  std::vector<Submission> submissions_;
  int recorded_ = 0;  // of those
  AttachedCopies attached_copies_;
  std::vector<int> first_submission_;  // of each stage, and then their total
  std::vector<int> last_submission_;   // of each kernel
  int finished_submissions_ = 0;
};

}  // namespace pumice::vulkan
