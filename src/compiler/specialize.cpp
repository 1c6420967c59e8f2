#include "compiler/specialize.h"

#include <algorithm>

#include "compiler/schedule/work.h"
#include "kernels/glsl/shader.h"

namespace pumice {
namespace {

// It may be wrong for the problem: files are edited, and a short name stands for many.
std::optional<Tile> tuned_tile(const TunedTiles& tiles, const Problem& problem) {
  const std::string name = name_of(problem);
  for (const std::string& key : {name, name.substr(0, name.find(';'))}) {
    if (tiles.contains(key)) return tiles.at(key);
  }
  return std::nullopt;
}

struct TileChoice {
  TileChoice(const Executable& executable, const Problem& problem)
      : tuned(tuned_tile(executable.tuned, problem)) {
    const std::vector<Tile> ranked = problem.kind->tiles(problem, executable.profile);
    best = ranked.at(0);
    if (tuned && std::ranges::count(ranked, *tuned) == 0) tuned.reset();
  }

  Tile best;
  std::optional<Tile> tuned;
};

}  // namespace

std::vector<Tile> choose_tiles(const Executable& executable, const Sizes& bucket) {
  // Ranking takes a millisecond, and many kernels have the same problem.
  std::map<Problem, TileChoice> choices;
  // The tuned tile may be what was rejected.
  const auto was_rejected = [&](int op) {
    return executable.adjustments.restrictions.reasons.contains(op);
  };
  std::vector<Tile> tiles;
  std::vector<Rejection> rejections;
  for (const Kernel& kernel : executable.schedule.kernels) {
    try {
      const Problem problem = problem_of(kernel, bucket);
      const auto& [best, tuned] = choices.try_emplace(problem, executable, problem).first->second;
      tiles.push_back(tuned && std::ranges::none_of(kernel.ops, was_rejected) ? *tuned : best);
    } catch (const Error& error) {
      rejections.emplace_back(kernel.ops, error);
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return tiles;
}

std::vector<Tile> tiles_for(const Executable& executable, const Sizes& bucket) {
  return bucket == executable.bucket ? executable.tiles : choose_tiles(executable, bucket);
}

bool is_tuned(const Executable& executable, const Kernel& kernel, const Tile& tile,
              const Sizes& bucket) {
  return tuned_tile(executable.tuned, problem_of(kernel, bucket)) == tile;
}

std::optional<Tile> leaner_tile(const Executable& executable, const Kernel& kernel,
                                const Tile& tile, const Sizes& bucket) {
  // Neighbours in the ranking differ little, and each that is tried has to be compiled.
  constexpr double kShare = 0.85;
  const Problem problem = problem_of(kernel, bucket);
  const auto registers_of = [&](const Tile& each) {
    return kernel.kind->footprint(problem, each, executable.profile).registers;
  };
  const double most = kShare * registers_of(tile);
  for (const Tile& next : kernel.kind->tiles(problem, executable.profile)) {
    if (registers_of(next) < most) return next;
  }
  return std::nullopt;
}

std::string rule_for(const Executable& executable, const Kernel& kernel, const Tile& tile,
                     const Sizes& bucket) {
  return is_tuned(executable, kernel, tile, bucket) ? "tuned on this device"
                                                    : kernel.kind->rule(kernel, executable.profile);
}

CommandList commands_for(const Executable& executable, const std::vector<Tile>& tiles,
                         const Sizes& sizes, Fit fit) {
  CommandList commands = plan_memory(executable.schedule, executable.profile, sizes, fit);
  set_grids(commands, executable, grids_for(executable, tiles), sizes);
  return commands;
}

std::vector<Expr> grids_for(const Executable& executable, const std::vector<Tile>& tiles) {
  std::vector<Expr> grids;
  for (const Kernel& kernel : executable.schedule.kernels)
    grids.push_back(kernel.kind->grid(kernel, tiles[grids.size()]));
  return grids;
}

void set_grids(CommandList& commands, const Executable& executable, const std::vector<Expr>& grids,
               const Sizes& sizes) {
  const Schedule& schedule = executable.schedule;
  for (CommandStage& stage : commands.stages) {
    for (Dispatch& dispatch : stage.dispatches) {
      dispatch.workgroups = grids[dispatch.kernel].evaluate(sizes);
      dispatch.work = work_of(schedule.kernels[dispatch.kernel], schedule, sizes);
    }
  }
}

std::vector<Shader> shaders_for(const Executable& executable, const std::vector<Tile>& tiles,
                                const CommandList& commands) {
  const Schedule& schedule = executable.schedule;
  std::vector<Shader> shaders;
  std::vector<Rejection> rejections;
  for (const CommandStage& stage : commands.stages) {
    for (const Dispatch& dispatch : stage.dispatches) {
      const Kernel& kernel = schedule.kernels[dispatch.kernel];
      try {
        shaders.push_back(generate_shader(kernel, tiles[dispatch.kernel], schedule.buffers,
                                          executable.profile, dispatch.reach));
      } catch (const Error& error) {
        rejections.emplace_back(kernel.ops, error);
      }
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return shaders;
}

}  // namespace pumice
