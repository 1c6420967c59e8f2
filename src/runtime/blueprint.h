#pragma once

#include <memory>
#include <optional>

#include "compiler/passes/passes.h"
#include "compiler/placement.h"
#include "compiler/schedule/memory.h"
#include "frontends/program_file.h"
#include "kernels/template.h"
#include "ops/lower.h"
#include "pumice/model.h"
#include "runtime/tuning_file.h"

namespace pumice {

/// The graph that runs and its schedule.
struct Compilation {
  Graph graph;
  Schedule schedule;
};

/// Options of compiling that come from experience: what a device or a call has shown is needed.
struct Adjustments {
  Restrictions restrictions;
  /// The ops for which no kernel could be made.
  Fallbacks on_cpu;
  /// Products whose operands overflowed half precision.
  std::set<int> float32_ops;
};

/// A model, planned for a profile. This needs no GPU, and never changes.
class Blueprint {
 public:
  /// With no profile, everything is on the CPU.
  Blueprint(const Source& source, const Options& options, std::optional<DeviceProfile> profile);
  Blueprint(std::string name, SourceProgram program, Options options,
            std::optional<DeviceProfile> profile);

  /// `other`, compiled again with these adjustments, and any more that `sizes` need.
  Blueprint(const Blueprint& other, Adjustments adjustments, const Sizes& sizes);
  /// For the body of one of `outer`'s loops.
  Blueprint(const Blueprint& outer, const Graph& body, const Sizes& sizes);

  using Bodies = std::vector<std::pair<const Graph*, std::shared_ptr<const Blueprint>>>;
  const Bodies& bodies() const { return bodies_; }

  /// The file's name, for messages.
  const std::string& name() const { return name_; }
  const Options& options() const { return options_; }
  const SourceProgram& program() const { return *program_; }
  /// The primitives before any rewrite.
  const ops::Lowered& lowered() const { return *lowered_; }
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  std::string device_name() const { return uses_gpu_ ? profile_.name : "cpu"; }
  bool uses_gpu() const { return uses_gpu_; }
  const DeviceProfile& profile() const { return profile_; }
  const passes::Settings& storage() const { return storage_; }
  const Fallbacks& fallbacks() const { return fallbacks_; }
  const Adjustments& adjustments() const { return adjustments_; }
  const std::shared_ptr<const Compilation>& compilation() const { return compilation_; }

  /// Its adjustments, with the rejected ops one step plainer: on the base tier, unfused, then on
  /// the CPU. Warns of a rejection that is a fault.
  Adjustments demoting(const KernelsRejected& rejected) const;
  /// Why the model cannot run: unsupported ops, or a fallback under `gpu_only`. Empty if it can.
  std::string obstacle() const;

  /// The sizes that stand for `sizes` when tiles are chosen. There are at most four such buckets.
  Sizes bucket_of(const Sizes& sizes) const;
  /// The tile of each kernel. Throws KernelsRejected.
  std::vector<Tile> tiles_for(const Sizes& bucket) const;
  /// What chose a kernel's tile.
  std::string rule_for(const Kernel& kernel, const Tile& tile, const Sizes& bucket) const;

 private:
  void compile(const Sizes& sizes);
  void compile_as_adjusted(const Sizes& sizes);
  const Tile& tile_for(const Kernel& kernel, const Sizes& bucket) const;

  std::string name_;
  Options options_;
  std::shared_ptr<const SourceProgram> program_;
  std::shared_ptr<const ops::Lowered> lowered_;
  bool uses_gpu_;
  DeviceProfile profile_;
  passes::Settings storage_;
  TunedTiles tuned_;
  Fallbacks filtered_;
  Adjustments adjustments_;

  Fallbacks fallbacks_;
  Bodies bodies_;
  std::shared_ptr<const Compilation> compilation_;
  // Ranking takes a millisecond, and many kernels have the same problem.
  struct Choice {
    Tile best;
    std::optional<Tile> tuned;
  };
  mutable std::map<Problem, Choice> choices_;
};

/// For messages: the first of `ops`, and how many more there are.
std::string describe_ops(const SourceProgram& program, const std::vector<int>& ops);

}  // namespace pumice
