#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "formats/program_file.h"
#include "ops/lower.h"
#include "passes/passes.h"
#include "placement/placement.h"
#include "pumice/model.h"
#include "runtime/tuning_file.h"
#include "schedule/memory.h"
#include "schedule/tiles.h"

namespace pumice {

/// The graph that runs and its schedule. It changes only if a kernel is rejected.
struct Compilation {
  Graph graph;
  Schedule schedule;
};

/// A model, planned for a profile. This needs no GPU, and reads no weights.
class Blueprint {
 public:
  /// With no profile, everything is on the CPU.
  Blueprint(const std::filesystem::path& path, const Options& options,
            std::optional<DeviceProfile> profile);
  Blueprint(std::string name, SourceProgram program, Options options,
            std::optional<DeviceProfile> profile);

  /// For the body of one of `outer`'s loops.
  Blueprint(const Blueprint& outer, const Graph& body);

  using Bodies = std::vector<std::pair<const Graph*, std::shared_ptr<Blueprint>>>;
  const Bodies& bodies() const { return bodies_; }

  /// The file's name, for messages.
  const std::string& name() const { return name_; }
  const Options& options() const { return options_; }
  const SourceProgram& program() const { return *program_; }
  /// The primitives before any rewrite.
  const ops::Lowered& lowered() const { return lowered_; }
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  std::string device_name() const { return uses_gpu_ ? profile_.name : "cpu"; }
  bool uses_gpu() const { return uses_gpu_; }
  const DeviceProfile& profile() const { return profile_; }
  const passes::Settings& storage() const { return storage_; }
  const Fallbacks& fallbacks() const { return fallbacks_; }
  const Restrictions& restrictions() const { return restrictions_; }
  const std::shared_ptr<const Compilation>& compilation() const { return compilation_; }

  /// Plans again with the rejected ops one step plainer: on the base tier, unfused, then on the
  /// CPU.
  void demote(const KernelsRejected& rejected);
  /// Why the model cannot run: unsupported ops, or a fallback under `gpu_only`. Empty if it can.
  std::string obstacle() const;

  /// The sizes that stand for `sizes` when tiles are chosen. There are at most four such buckets.
  Sizes bucket_of(const Sizes& sizes) const;
  /// The tile of each kernel. Throws KernelsRejected.
  std::vector<Tile> tiles_for(const Sizes& bucket) const;
  /// What chose a kernel's tile.
  std::string rule_for(const Kernel& kernel, const Tile& tile, const Sizes& bucket) const;

 private:
  void place(Fallbacks filtered);
  void compile();
  void restrict(const KernelsRejected& rejected);

  std::string name_;
  Options options_;
  std::shared_ptr<const SourceProgram> program_;
  ops::Lowered lowered_;
  bool uses_gpu_;
  DeviceProfile profile_;
  passes::Settings storage_;
  TunedTiles tuned_;
  mutable TunedTiles
      chosen_;  // Ranking takes a millisecond, and many kernels have the same problem.
  Fallbacks fallbacks_;
  Restrictions restrictions_;
  Bodies bodies_;
  std::shared_ptr<const Compilation> compilation_;
};

}  // namespace pumice
