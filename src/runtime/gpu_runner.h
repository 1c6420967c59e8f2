#pragma once

#include <list>

#include "backends/cpu/evaluate.h"
#include "backends/vulkan/recording.h"
#include "compiler/executable.h"
#include "compiler/schedule/resize.h"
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

  /// Compiles and records on first use. Throws KernelsRejected, or HalfOverflow for a weight.
  vulkan::Recording& recording_for(const Sizes& sizes, const Instrumentation& instrumentation);
  /// Compiles the kernels of all the sizes that the model allows, where they fit the device.
  void compile_buckets();
  /// Sends the stage's uploads from `values`, runs it, and adds its downloads. A large one owns its
  /// memory, and the others last until the next call. Throws HalfOverflow.
  void run_stage(vulkan::Recording& recording, int index, const Sizes& sizes, cpu::Values& values,
                 const vulkan::Attachments& attachments);

  /// A copy of what a buffer holds, in its stored dtype.
  Array read(BufferId buffer, const Range& range, const Sizes& sizes) const;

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
  };
  const Arrangement& arrange(const Sizes& sizes, const Instrumentation& instrumentation);

  struct Cached {
    Sizes sizes;
    Instrumentation instrumentation;
    std::unique_ptr<vulkan::Recording> recording;
  };

  Form& form_;
  const Executable& executable_;
  const Schedule& schedule_;
  std::shared_ptr<vulkan::Device> device_;
  vulkan::Arenas arenas_;
  bool may_hold_faults_ = false;
  std::list<Arrangement> arrangements_;  // latest first
  std::list<Cached> recordings_;         // the same
  std::map<BufferId, ResultMemory> result_memory_;
};

}  // namespace pumice
