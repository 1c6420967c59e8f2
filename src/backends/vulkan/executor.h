#pragma once

#include <functional>
#include <memory>

#include "backends/vulkan/pipeline.h"
#include "compiler/schedule/memory.h"
#include "kernels/template.h"

namespace pumice::vulkan {

/// A kernel as it will be dispatched.
struct Variant {
  Tile tile;
  std::shared_ptr<const Pipeline> pipeline;
};

enum class Timing : uint8_t { None, Stages, Kernels };

/// The memory of one schedule on a device.
class Arenas {
 public:
  Arenas(std::shared_ptr<Device> device, const Schedule& schedule);

  /// Has `fill` write each of `buffers`, which are weights or state, and sends them to the device.
  void upload(const std::vector<BufferId>& buffers,
              const std::function<void(BufferId, std::byte*)>& fill) const;
  void download(const Range& range, std::byte* out) const;

  /// Grows the activations and the staging memory. If either grew, older recordings are void.
  bool reserve(int64_t activation_bytes, int64_t staging_bytes);
  const Memory& memory_of(const Range& range) const;
  const Memory& staging() const { return *staging_; }
  /// Where states are copied aside. There is none unless the schedule saves one.
  const Memory& saved_states() const { return saved_states_.value(); }
  /// What a kernel has reported since `clear_faults`.
  FaultRecord fault_in(BufferId buffer) const;
  void clear_faults() const;
  void fetch_faults() const;
  Device& device() const { return *device_; }
  /// Weights, state with its saved copies, and activations.
  int64_t device_bytes() const;

 private:
  std::shared_ptr<Device> device_;
  const Schedule& schedule_;
  std::vector<Memory> weights_;
  Memory state_;
  std::optional<Memory> saved_states_;
  std::optional<Memory> faults_;
  std::unique_ptr<Memory> activations_;
  std::unique_ptr<Memory> staging_;
};

/// Where each buffer that crosses lies in the staging memory.
struct Staging {
  Staging(const Schedule& schedule, const MemoryPlan& plan);
  std::map<BufferId, int64_t> offsets;
  int64_t bytes = 0;
};

/// For each resident buffer, the memory that it is copied from or to in one run.
using Attachments = std::map<BufferId, const Memory*>;

/// The commands for one set of sizes, recorded once and replayed.
class Recording {
 public:
  struct Request {
    const Schedule& schedule;
    const DeviceProfile& profile;
    const std::vector<Variant>& variants;
    const Sizes& sizes;
    Timing timing;
    /// Uploads and downloads that do not cross to the host, but have memory attached.
    std::set<BufferId> resident;
  };
  /// `arenas` must have room for `plan`.
  Recording(const Arenas& arenas, MemoryPlan plan, const Request& request);

  const MemoryPlan& plan() const { return plan_; }
  /// Where the host writes an upload, or reads a download.
  std::byte* host_memory(BufferId buffer) const {
    return arenas_.staging().data() + staging_.offsets.at(buffer);
  }
  const std::set<BufferId>& resident() const { return resident_; }
  /// What earlier calls did to the state can no longer be taken back.
  void begin_call() { finished_submissions_ = 0; }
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
  void record_stage(int index, const Request& request);
  void record_dispatch(const Dispatch& dispatch, const Request& request, double& pending_flops);
  VkDescriptorSet describe(const Dispatch& dispatch, const Pipeline& pipeline);
  uint32_t write_timestamp();
  void record_attachments(int stage, const Attachments& attachments);
  void copy_saved_states(const Commands& commands, const Stage& stage, bool back) const;
  void undo(const Commands& commands, const UndoLog& log) const;

  struct Measurement {
    int kernel;
    uint32_t start;
    uint32_t end;
  };

  const Arenas& arenas_;
  const Schedule& schedule_;
  Sizes sizes_;
  MemoryPlan plan_;
  Staging staging_;
  std::vector<Variant> variants_;  // to keep their pipelines alive
  Owned<VkDescriptorPool> descriptors_;
  Owned<VkQueryPool> queries_;
  uint32_t query_count_ = 0;
  std::vector<Measurement> measurements_;
  Commands commands_;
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
