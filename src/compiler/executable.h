#pragma once

#include <map>
#include <memory>

#include "compiler/passes/passes.h"
#include "compiler/placement.h"
#include "compiler/schedule/schedule.h"
#include "kernels/template.h"
#include "ops/lower.h"
#include "pumice/model.h"

namespace pumice {

/// By the name of a problem, or the short form of that.
using TunedTiles = std::map<std::string, Tile>;

/// Options of compiling that come from experience: what a device or a call has shown is needed.
struct Adjustments {
  Restrictions restrictions;
  /// The ops for which no kernel could be made.
  Fallbacks on_cpu;
  /// Products whose operands overflowed half precision.
  std::set<int> float32_ops;
  /// Inputs that calls have given on the device.
  std::set<int> float32_inputs;
  /// Whether any value did not suit half precision, so that no product takes over a norm.
  bool keeps_norms = false;
};

struct CompileOptions {
  /// The file's name, for messages.
  std::string name;
  /// The compiler reads none of the files that these name, and gives its notes as data.
  Options options;
  TunedTiles tuned;
  Adjustments adjustments;
  /// The payloads that other methods write to, and that are therefore state in this one.
  std::vector<StoredArray> written_elsewhere;
  /// Whether an entry of an option that matches nothing gets a note. It may be for another method.
  bool notes_unmatched_entries = true;
  /// Whether to fill `Executable::printed_stages`.
  bool prints_stages = false;
};

/// One method, compiled for a profile. It is plain data, and never changes.
struct Executable : CompileOptions {
  std::shared_ptr<const SourceProgram> program;
  /// The primitives before any rewrite.
  std::shared_ptr<const ops::Lowered> lowered;
  bool uses_gpu = false;
  DeviceProfile profile;
  passes::Settings storage;
  /// The ops that the user's lists send to the CPU, and all that run there.
  Fallbacks filtered;
  Fallbacks fallbacks;

  /// The graph that runs.
  Graph graph;
  Schedule schedule;
  /// The bucket of the sizes that it was compiled for, and each kernel's tile in that.
  Sizes bucket;
  std::vector<Tile> tiles;
  /// The positions of the inputs that the host rounds to half precision as it sends them.
  std::set<int> rounded_inputs;
  /// The body of each loop, which is a model of its own.
  std::vector<std::pair<const Graph*, std::shared_ptr<const Executable>>> bodies;

  /// For the user: options that matched nothing, and faults that were worked round.
  std::vector<std::string> notes;
  /// The name and text of each stage, from the source ops to the kernels.
  std::vector<std::pair<std::string, std::string>> printed_stages;

  /// The program's, and then a likely value for each size that depends on data.
  Sizes example_sizes() const { return lowered->graph.with_measured(program->example_sizes()); }
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  std::string device_name() const { return uses_gpu ? profile.name : "cpu"; }
  /// Whether a product has taken over a norm, here or in the body of a loop.
  bool folds_norms() const;
  /// Why it cannot run: unsupported ops, or a fallback under `gpu_only`. Empty if it can.
  std::string obstacle() const;
};

/// For messages: the first of `ops`, and how many more there are.
std::string describe_ops(const SourceProgram& program, const std::vector<int>& ops);

}  // namespace pumice
