#pragma once

#include <list>

#include "backends/cpu/evaluate.h"
#include "backends/vulkan/executor.h"
#include "runtime/blueprint.h"
#include "runtime/residence.h"

namespace pumice {

/// How a call is recorded, for the tools that look inside one.
struct Instrumentation {
  vulkan::Timing timing = vulkan::Timing::None;
  /// No activation is overwritten, so that each can be read after the call.
  bool keep_all = false;
  /// In place of the blueprint's tiles.
  std::vector<Tile> tiles;
  Residence residence;

  bool operator==(const Instrumentation&) const = default;
};

/// A finite value was too large for the half precision that these source ops round it to. It is no
/// Error, since the call is made again.
struct HalfOverflow : std::exception {
  explicit HalfOverflow(std::set<int> products) : products(std::move(products)) {}
  std::set<int> products;
};

/// One compilation on a device: its weights, state, pipelines and recordings.
class GpuProgram {
 public:
  GpuProgram(const Blueprint& blueprint, std::shared_ptr<vulkan::Device> device);

  /// Compiles and records on first use. Throws KernelsRejected, or HalfOverflow for a weight.
  vulkan::Recording& recording_for(const Sizes& sizes, const Instrumentation& instrumentation);
  /// Sends the stage's uploads from `values`, runs it, and adds its downloads, which last until the
  /// next call. Throws HalfOverflow.
  void run_stage(vulkan::Recording& recording, int index, const Sizes& sizes, cpu::Values& values,
                 const vulkan::Attachments& attachments);

  /// Moves those that live on the GPU there, and leaves their places empty.
  void take_states(std::vector<Array>& states) const;
  /// Fills those places.
  void read_states(std::vector<Array>& states) const;
  /// A copy of what a buffer holds, in its stored dtype.
  Array read(BufferId buffer, const Range& range, const Sizes& sizes) const;

  int64_t device_bytes() const { return arenas_.device_bytes(); }

 private:
  /// The kernels that run, each with whether it needs a wide shader.
  using Running = std::vector<std::pair<int, bool>>;

  /// Compiles these shaders side by side. Returns why each that failed did, by its source.
  std::map<std::string, Error> compile(const std::vector<Shader>& shaders);
  std::vector<vulkan::Variant> variants_for(const std::vector<Tile>& tiles, const Running& running);
  std::vector<BufferId> buffers_in(Arena arena) const;
  void upload_weights() const;
  bool write_stored(BufferId buffer, const Array& value, std::byte* out) const;
  void check_faults(const vulkan::Recording& recording, int stage) const;

  struct Cached {
    Sizes sizes;
    Instrumentation instrumentation;
    std::unique_ptr<vulkan::Recording> recording;
  };

  const Blueprint& blueprint_;
  std::shared_ptr<const Compilation> compilation_;
  const Schedule& schedule_;
  vulkan::Arenas arenas_;
  bool has_weights_ = false;
  bool may_hold_faults_ = false;
  std::map<std::string, std::shared_ptr<const vulkan::Pipeline>> pipelines_;    // by source
  std::map<std::pair<Sizes, Running>, std::vector<vulkan::Variant>> variants_;  // by bucket
  std::list<Cached> recordings_;                                                // latest first
};

}  // namespace pumice
