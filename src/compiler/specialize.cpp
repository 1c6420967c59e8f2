#include "compiler/specialize.h"

#include <algorithm>
#include <cmath>

#include "compiler/schedule/memory.h"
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

Sizes bucket_of(const Executable& executable, const Sizes& sizes) {
  // By the product of the dynamic sizes: each bucket's upper end, and what stands for it.
  constexpr std::array<std::pair<double, double>, 4> kBuckets{
      {{4, 1}, {48, 16}, {320, 128}, {INFINITY, 512}}};
  const auto bucket = [&](const Sizes& values) {
    double product = 1;
    for (const int64_t value : values) product *= static_cast<double>(value);
    return std::ranges::find_if(kBuckets,
                                [&](const auto& range) { return product <= range.first; });
  };
  Sizes typical = executable.program->example_sizes();
  if (bucket(sizes) == bucket(typical)) return typical;
  double remaining = bucket(sizes)->second;
  for (size_t i = 0; i < typical.size(); ++i) {
    const double share = std::pow(remaining, 1.0 / static_cast<double>(typical.size() - i));
    typical[i] = std::clamp<int64_t>(std::llround(share), executable.program->symbols[i].min,
                                     executable.program->symbols[i].max);
    remaining /= static_cast<double>(typical[i]);
  }
  return typical;
}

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
                         const Sizes& sizes, bool keep_all) {
  CommandList commands = plan_memory(executable.schedule, executable.profile, sizes, keep_all);
  for (CommandStage& stage : commands.stages) {
    for (Dispatch& dispatch : stage.dispatches) {
      const Kernel& kernel = executable.schedule.kernels[dispatch.kernel];
      dispatch.work = work_of(kernel, executable.schedule, sizes);
    }
  }
  set_grids(commands, executable, tiles, sizes);
  return commands;
}

void set_grids(CommandList& commands, const Executable& executable, const std::vector<Tile>& tiles,
               const Sizes& sizes) {
  for (CommandStage& stage : commands.stages) {
    for (Dispatch& dispatch : stage.dispatches) {
      const Kernel& kernel = executable.schedule.kernels[dispatch.kernel];
      dispatch.workgroups = kernel.kind->grid(kernel, tiles[dispatch.kernel]).evaluate(sizes);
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
