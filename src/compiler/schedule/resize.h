// What the sizes of a call decide about a command list, beside where its buffers lie.
#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// What a buffer of `type` must hold. A bad index reads the first row, even of an empty tensor.
TensorType room_for(TensorType type);

/// Sets the sizes among the push constants. Says whether the shader must compute in 64 bits. Throws
/// DoesNotFit.
bool push_sizes(Dispatch& dispatch, const Schedule& schedule, const Sizes& sizes);
void size_transfers(CommandStage& commands, const Schedule& schedule, const Sizes& sizes);

/// Fits a command list to other sizes, where its memory, bindings and shaders serve those too. The
/// layers of a model are mostly alike, so it works each kind out once.
class Resizer {
 public:
  /// `grids` has the number of workgroups of each kernel.
  Resizer(const CommandList& plan, const Schedule& schedule, std::vector<Expr> grids);

  /// False if it cannot. `plan` may then be resized again, but not run.
  bool resize(CommandList& plan, const Sizes& sizes) const;
  /// The same for one stage, which needs no size that is measured after it.
  bool resize(CommandList& plan, int stage, const Sizes& sizes) const;

 private:
  struct Demands {
    /// Each distinct size in bytes, with the least room that any such buffer has.
    std::vector<std::pair<Expr, int64_t>> rooms;
    /// Each distinct condition of a kernel, with whether it holds.
    std::vector<std::pair<Expr, bool>> conditions;
    /// For each dispatch, the position of the first that sizes act on in the same way.
    std::vector<int> twins;
  };
  Demands demands_of(const CommandList& plan, int stage) const;

  const Schedule& schedule_;
  std::vector<Expr> grids_;
  std::vector<Demands> stages_;
};

}  // namespace pumice
