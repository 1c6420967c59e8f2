#include "runtime/spills.h"

#include "compiler/specialize.h"

namespace pumice {

CompiledTiles compile_without_spills(const Executable& executable, const Sizes& bucket,
                                     const std::vector<Tile>& tiles, const CompileTiles& compile) {
  constexpr int kMostTries = 3;
  const std::vector<Kernel>& kernels = executable.schedule.kernels;
  const auto spills = [](const std::shared_ptr<const vulkan::Pipeline>& pipeline) {
    return pipeline ? spills_in(pipeline->statistics) : 0;
  };
  CompiledTiles best{tiles, compile(tiles)};
  CompiledTiles tried = best;
  for (int round = 0; round < kMostTries; ++round) {
    // Ranking takes a millisecond, and many kernels have the same problem.
    std::map<std::pair<Problem, Tile>, std::optional<Tile>> successors;
    std::vector<Tile> next = tried.tiles;
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (spills(tried.pipelines[i]) == 0 || is_tuned(executable, kernels[i], tiles[i], bucket))
        continue;
      const auto [entry, is_new] =
          successors.try_emplace({problem_of(kernels[i], bucket), next[i]});
      if (is_new) entry->second = leaner_tile(executable, kernels[i], next[i], bucket);
      next[i] = entry->second.value_or(next[i]);
    }
    if (next == tried.tiles) break;
    try {
      tried = {next, compile(next)};
    } catch (const KernelsRejected&) {
      break;  // The tiles so far are right, and only slower.
    }
    for (size_t i = 0; i < kernels.size(); ++i) {
      // A leaner tile reuses less, so it must save most of the spills.
      if (2 * spills(tried.pipelines[i]) >= spills(best.pipelines[i])) continue;
      best.tiles[i] = tried.tiles[i];
      best.pipelines[i] = tried.pipelines[i];
    }
  }
  return best;
}

}  // namespace pumice
