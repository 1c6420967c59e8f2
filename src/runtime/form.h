#pragma once

#include "backends/cpu/evaluate.h"
#include "base/turns.h"
#include "compiler/replace_weights.h"
#include "compiler/schedule/memory.h"
#include "runtime/pipeline_cache.h"
#include "runtime/spills.h"
#include "runtime/weights.h"

namespace pumice {

/// What the forms of a program share, and the lock under which any of them is loaded.
struct Loader {
  Turns turns;
  PipelineCache pipelines;
};

/// Takes the turn, or fails where waiting would hang. `name` is the model's.
class LoadingTurn {
 public:
  LoadingTurn(Turns& turns, const std::string& name);

 private:
  Turns::Turn turn_;
};

class Form;

/// The weights and state of some forms, for a new one to share.
struct Placed {
  Placed() = default;
  /// They must outlive it. Null ones are skipped.
  explicit Placed(const std::vector<std::shared_ptr<Form>>& forms);

  Layout layout;
  Allocations weights;
  Allocations states;
};

/// An executable with all that instances share: its weights, on the host or the device, and its
/// pipelines. Any thread may use it.
class Form {
 public:
  /// `executable` was compiled for `placed`. The weights of its part on the CPU are read now.
  Form(std::shared_ptr<const Executable> executable, const Placed& placed,
       const std::shared_ptr<Loader>& loader);

  /// `other` with other weights, of which `changed` marks the nodes. It has the same pipelines.
  /// Needs the loader's lock.
  Form(const Form& other, std::shared_ptr<const Executable> executable, Allocations weights,
       const std::vector<bool>& changed);

  struct Specialization {
    CommandList commands;
    std::vector<Expr> grids;
    vulkan::Pipelines pipelines;
    std::vector<vulkan::SharedMemory> weights;
  };
  /// Compiles and loads on first use. `tiles`, if any, replace the executable's own. Throws
  /// KernelsRejected, or HalfOverflow for a weight.
  Specialization specialize(const std::shared_ptr<vulkan::Device>& device, const Sizes& sizes,
                            const std::vector<Tile>& tiles, Fit fit,
                            const std::set<BufferId>& resident = {});

  /// The tiles that `part` runs with at `sizes`, if it is this form's executable or that of a body.
  /// They are the compiler's own, but for those that were found to spill.
  std::optional<std::vector<Tile>> tiles_of(const Executable& part, const Sizes& sizes) const;

  const Executable& executable() const { return *executable_; }
  const std::shared_ptr<const Executable>& shared_executable() const { return executable_; }
  const Allocations& weights() const { return weights_; }
  const Allocations& states() const { return states_; }
  const std::map<const Graph*, std::shared_ptr<Form>>& bodies() const { return bodies_; }
  /// All that the CPU needs of the file.
  const cpu::Values& constants() const { return constants_; }
  /// The answers, and the next values of the states that change on the CPU.
  const std::vector<NodeId>& host_results() const { return host_results_; }

 private:
  void read_constants();

  /// The kernels that run, each with what the sizes decide about its shader.
  using Running = std::vector<std::pair<int, Reach>>;

  const std::shared_ptr<const Executable> executable_;
  const std::shared_ptr<Loader> loader_;
  const Allocations weights_;
  const Allocations states_;
  std::map<const Graph*, std::shared_ptr<Form>> bodies_;
  std::vector<NodeId> host_results_;
  cpu::Values constants_;

  // Under the loader's lock.
  std::shared_ptr<vulkan::Device> device_;
  std::map<Sizes, std::vector<Tile>> tiles_;  // by bucket, the latest that were compiled
  std::map<std::pair<Sizes, Running>, CompiledTiles> pipelines_;
};

/// Each of `forms` with other weights, or null where it has to be compiled again. They share what
/// they did. Needs their loader's lock.
std::vector<std::shared_ptr<Form>> replace_weights(const std::vector<std::shared_ptr<Form>>& forms,
                                                   const Replacements& replacements);

}  // namespace pumice
