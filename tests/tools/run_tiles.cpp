// Runs a model with other tiles than this device would choose, for tests/python/test_tiles.py.
//
//   pumice_run_tiles MODEL FOLDER CHOICE [OPTION VALUE]...
//
// CHOICE is "targets", for the tiles that the built-in targets choose at real sizes, or the size of
// a seeded sample of all legal tiles, or "shared" for a sample of those that share operands. It
// reads FOLDER/input_I.npy. For each round R it writes FOLDER/output_R_I.npy, and prints a line
// with the width of store and the variant of each kernel.
#include <algorithm>
#include <random>

#include "device/targets.h"
#include "frontends/npy.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"
#include "runtime/option_names.h"
#include "runtime/session.h"

namespace pumice {
namespace {

// The same kernel at the sizes of real models. A tile is right at any size, and only fast at one.
std::vector<Problem> at_real_sizes(const Problem& own) {
  if (own.kept_bytes != 0) return {own};  // Its tile must have all its rows.
  struct Extents {
    int64_t batch, rows, columns, depth, keys;
  };
  std::vector<Extents> all{{1, 128, 768, 1, 1}, {1, 4096, 64, 1, 1}};
  if (own.kind->name() == "matmul")
    all = {{1, 128, 768, 3072, 1}, {1, 4096, 768, 768, 1}, {1, 3136, 64, 576, 1}};
  if (own.kind->name() == "matrix-vector") all = {{1, 1, 2048, 8192, 1}, {1, 1, 32000, 576, 1}};
  if (own.kind->name() == "attention") {
    all = {{12, 128, own.columns, own.depth, 128},
           {6, 1500, own.columns, own.depth, 1500},
           {32, 1, own.columns, own.depth, 1024}};
  }
  std::vector<Problem> problems;
  for (const auto& [batch, rows, columns, depth, keys] : all) {
    Problem& p = problems.emplace_back(own);
    std::tie(p.batch, p.rows, p.columns, p.depth, p.keys) =
        std::tie(batch, rows, columns, depth, keys);
  }
  return problems;
}

// Where the device's subgroups are narrower than the target's, it takes more of them. Its fragments
// are smaller too, so that each subgroup still has as many.
bool divide_among_subgroups(Tile& tile, int units, const MatrixShape& fragment) {
  for (bool by_rows = true; tile.row_units * tile.column_units * tile.depth_units < units;
       by_rows = !by_rows)
    (by_rows ? tile.row_units : tile.column_units) *= 2;
  return tile.row_units * tile.column_units * tile.depth_units == units &&
         tile.rows % (tile.row_units * fragment.m * tile.passes) == 0 &&
         tile.columns % (tile.column_units * fragment.n) == 0;
}

// The target's best tile that this device can hold.
Tile chosen_by(DeviceProfile target, const Problem& problem, const DeviceProfile& device) {
  target.limits = restrict_to(device, target).limits;
  target.tuning.emulate_matrix_registers = device.tuning.emulate_matrix_registers;
  for (Tile tile : problem.kind->tiles(problem, target)) {
    if (!problem.uses_matrix_units || tile.in_fragments) return tile;
    if (problem.kind->name() == "attention"
            ? tile.columns <= device.subgroup_size
            : divide_among_subgroups(tile, tile.threads / device.subgroup_size,
                                     device.matrix_shapes.at(0)))
      return tile;
  }
  fail("{} has no tile for {} that this device can run", target.name, name_of(problem));
}

std::vector<Tile> choices_of_targets(const Problem& own, const DeviceProfile& device) {
  std::set<Tile> tiles;
  for (const DeviceProfile& target : built_in_targets()) {
    if ((own.uses_matrix_units && !target.features.cooperative_matrix) ||
        (own.may_use_fragments && !target.features.matrix_registers))
      continue;
    for (const Problem& problem : at_real_sizes(own))
      tiles.insert(chosen_by(target, problem, device));
  }
  return {tiles.begin(), tiles.end()};
}

std::vector<Tile> sample(const Problem& own, const DeviceProfile& device, int count,
                         std::mt19937& generator) {
  const std::vector<Problem> problems = at_real_sizes(own);
  std::vector<Tile> tiles;
  for (int i = 0; i < count; ++i) {
    const std::vector<Tile> legal =
        problems[i % problems.size()].kind->tiles(problems[i % problems.size()], device);
    tiles.push_back(legal[generator() % legal.size()]);
  }
  return tiles;
}

std::vector<Tile> sharing_operands(const Problem& own, const DeviceProfile& device,
                                   std::mt19937& generator) {
  constexpr size_t kCount = 3;
  std::vector<Tile> tiles = own.kind->tiles(at_real_sizes(own).at(1), device);
  const Tile first = tiles.at(0);
  std::erase_if(tiles, [](const Tile& tile) { return !tile.shares_operands; });
  std::ranges::shuffle(tiles, generator);
  tiles.resize(std::clamp<size_t>(tiles.size(), 1, kCount), first);
  return tiles;
}

void run(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 3; i < words.size(); i += 2) set_option(options, words[i], {words.at(i + 1)});
  const vulkan::Adapter* adapter = choose_adapter(options);
  DeviceProfile profile = profile_for(*adapter, options);
  profile.tuning.emulate_matrix_registers |= profile.tuning.slow_compiler;  // for its short code
  Session session(words.at(0), read_program(Source(words[0]), ""), options, adapter, profile);
  const std::filesystem::path folder = words.at(1);
  const Executable& executable = session.latest_executable();
  const Schedule& schedule = executable.schedule;
  const Sizes sizes = executable.example_sizes();
  std::vector<Array> inputs;
  for (size_t i = 0; i < executable.inputs().size(); ++i)
    inputs.push_back(read_npy(read_file(folder / fmt::format("input_{}.npy", i))));

  // NOLINTNEXTLINE(bugprone-random-generator-seed): the sample is meant to repeat
  std::mt19937 generator(0);
  std::vector<std::vector<Tile>> candidates;
  size_t rounds = 0;
  for (const Kernel& kernel : schedule.kernels) {
    const Problem own = problem_of(kernel, sizes);
    if (words.at(2) == "targets") {
      candidates.push_back(choices_of_targets(own, executable.profile));
    } else if (words[2] == "shared") {
      candidates.push_back(sharing_operands(own, executable.profile, generator));
    } else {
      candidates.push_back(sample(own, executable.profile, std::stoi(words[2]), generator));
    }
    rounds = std::max(rounds, candidates.back().size());
  }
  for (size_t round = 0; round < rounds; ++round) {
    Instrumentation how;
    std::vector<std::string> names;
    for (const Kernel& kernel : schedule.kernels) {
      const std::vector<Tile>& own = candidates[how.tiles.size()];
      how.tiles.push_back(own[std::min(round, own.size() - 1)]);
      names.push_back(
          fmt::format("{} {}", kernel.lanes, kernel.kind->variant(kernel, how.tiles.back())));
    }
    fmt::print("{}\n", fmt::join(names, ","));
    const std::vector<Tensor> outputs = session.run(inputs, how);
    for (size_t i = 0; i < outputs.size(); ++i) {
      os::OutputFile file(folder / fmt::format("output_{}_{}.npy", round, i));
      write_npy(file, outputs[i]);
      file.commit();
    }
  }
}

}  // namespace
}  // namespace pumice

int main(int count, char** words) try {
  pumice::run({words + 1, words + count});
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
