#pragma once

#include "tools/check/effects.h"

namespace pumice::reports {

/// The kernels that run at `sizes`, by their problems.
std::map<Problem, std::vector<int>> kernels_by_problem(const Executable& executable,
                                                       const Sizes& sizes);

/// Microseconds by kernel, and under -1 those of the call.
using KernelTimes = std::map<int, double>;
double total_time(const KernelTimes& times, const std::vector<int>& kernels);

/// Runs a whole model with given tiles, so that one run times them all, with weights as cold as
/// they are in use.
class TileTimer {
 public:
  /// Fails unless the model runs on a GPU, and is right with the compiler's own tiles.
  TileTimer(Session& session, std::span<const Array> inputs);

  const Executable& executable() const { return session_.latest_executable(); }
  const Sizes& sizes() const { return sizes_; }
  /// The compiler's choice for each kernel.
  const std::vector<Tile>& initial_tiles() const { return initial_; }

  /// Medians, with a tile for each kernel. Nothing if one does not compile, or any run is wrong.
  std::optional<KernelTimes> measure(const std::vector<Tile>& tiles, vulkan::Timing timing);

 private:
  Effects call_afresh(const Instrumentation& how = {}, const Inspector& inspect = {});
  Verdict judge(const Effects& effects) const;

  Session& session_;
  std::span<const Array> inputs_;
  double tolerance_;
  Effects reference_;
  Sizes sizes_;
  std::vector<Tile> initial_;
};

}  // namespace pumice::reports
