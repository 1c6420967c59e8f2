#pragma once

#include <list>

#include "backends/cpu/evaluate.h"
#include "backends/vulkan/recording.h"
#include "compiler/executable.h"
#include "compiler/schedule/resize.h"
#include "runtime/expected_sizes.h"
#include "runtime/form.h"
#include "runtime/residence.h"
#include "runtime/result_memory.h"

namespace pumice {

/// How a call is recorded, for the tools that look inside one.
struct Instrumentation {
  vulkan::Timing timing = vulkan::Timing::None;
  /// No activation is overwritten, so that each can be read after the call.
  bool keep_all = false;
  /// In place of the executable's tiles.
  std::vector<Tile> tiles;
  Residence residence;

  bool operator==(const Instrumentation&) const = default;
};

/// One instance's use of a form on the device: its activations and its recordings.
class GpuRunner {
 public:
  /// `states` has the memory of each of the form's allocations of state.
  GpuRunner(Form& form, const std::shared_ptr<vulkan::Device>& device,
            std::vector<vulkan::SharedMemory> states);

  /// Compiles and records, as the first call at these sizes would. Throws KernelsRejected, or
  /// HalfOverflow for a weight.
  void prepare(const Sizes& sizes);
  /// Compiles the kernels of all the sizes that the model allows, where they fit the device.
  void compile_buckets();

  /// Throws as `prepare`. `instrumentation` must last until the call ends.
  void begin_call(const Sizes& sizes, const Instrumentation& instrumentation);
  /// Sends the stage's uploads from `values`, runs it, and adds its downloads. A large one owns its
  /// memory, and the others last until the next call. `sizes` has those that have been measured.
  /// Throws as `prepare`, and OutOfRoom.
  void run_stage(int index, const Sizes& sizes, cpu::Values& values,
                 vulkan::Attachments attachments);
  /// Puts the state back as it was at `begin_call`.
  void roll_back();

  // Of the latest call.
  const std::set<BufferId>& resident() const { return resident_.second; }
  /// One for all the stages, or one for each if any size depends on data.
  const std::vector<std::shared_ptr<vulkan::Recording>>& recordings() const { return in_use_; }
  std::vector<vulkan::Recording::Interval> times() const;
  /// The sizes that its memory and tiles were chosen for.
  const Sizes& planned_sizes() const { return planned_; }
  /// A copy of what a buffer holds, in its stored dtype.
  Array read(BufferId buffer, const Sizes& sizes) const;

  /// If so, it has its weights.
  bool has_run() const { return !arrangements_.empty(); }
  int64_t device_bytes() const { return arenas_.device_bytes(); }

 private:
  void check_faults(const vulkan::Recording& recording, int stage) const;

  /// A plan of memory with its descriptors, from which recordings for other sizes are made.
  struct Arrangement {
    Sizes bucket;
    Instrumentation instrumentation;
    CommandList plan;                // as it was last resized
    std::optional<Resizer> resizer;  // if any size is dynamic
    std::shared_ptr<const vulkan::BoundPlan> bound;
    Sizes fitted;  // the last sizes that the whole of it was found to hold
  };
  Arrangement& arrange(const Sizes& sizes, const Instrumentation& instrumentation);
  void arrange_for_expected(const Sizes& sizes);

  struct Cached {
    Sizes sizes;
    Instrumentation instrumentation;
    /// For a recording of one stage: that, and what it shares its memory by with the others.
    std::pair<int, const vulkan::BoundPlan*> part;
    std::set<BufferId> attached;
    std::shared_ptr<vulkan::Recording> recording;
  };
  void take_result_memory(int stage, const Sizes& sizes);
  std::set<BufferId> attached_buffers() const;
  std::shared_ptr<vulkan::Recording> find_recording(const Cached& key);
  std::shared_ptr<vulkan::Recording> record(Cached key, const CommandList& plan);
  std::shared_ptr<vulkan::Recording> whole_recording(const Sizes& sizes);
  std::shared_ptr<vulkan::Recording> stage_recording(int stage, const Sizes& sizes);

  Form& form_;
  const Executable& executable_;
  const Schedule& schedule_;
  std::shared_ptr<vulkan::Device> device_;
  vulkan::Arenas arenas_;
  bool may_hold_faults_ = false;
  std::list<Arrangement> arrangements_;  // latest first
  std::list<Cached> recordings_;         // the same
  std::map<BufferId, ResultMemory> result_memory_;
  std::set<BufferId> importing_;  // of those
  ExpectedSizes expected_;

  const Instrumentation* how_ = nullptr;
  std::pair<Residence, std::set<BufferId>> resident_;
  std::map<BufferId, ResultMemory::Loan> results_;  // of the stages that have yet to run
  Sizes planned_;
  std::vector<std::shared_ptr<vulkan::Recording>> in_use_;
};

}  // namespace pumice
