// Compiles a model's pipelines on the first device, and prints what its driver says of them. No
// weight is loaded and nothing runs.
//
//   pumice_print_pipelines MODEL [OPTION VALUE]...
//
// Each distinct pipeline at the example's sizes gets a line of JSON, with its `problem`, the
// `first` tile that the compiler chose, and the one `kept` after any that spills has been replaced.
// Each has:
//
//   variant               such as "matmul cooperative 64x32x128"
//   tile                  every field of the tile
//   registers             the template's estimate for one thread
//   multiplies_per_load   for each element that is loaded into a register; 0 if it is no product
//   subgroup_size         0 where the driver chooses
//   spills                in the driver's unit, and 0 for none
//   statistics            all that the driver says, from which the occupancy follows
//
// A kernel that the driver rejects is an error.
#include <nlohmann/json.hpp>

#include "compiler/compile.h"
#include "compiler/specialize.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"
#include "runtime/option_names.h"
#include "runtime/pipeline_cache.h"
#include "runtime/spills.h"

namespace pumice {
namespace {

using Json = nlohmann::ordered_json;

Json describe(const Executable& executable, int index, const CompiledTiles& compiled) {
  const Kernel& kernel = executable.schedule.kernels[index];
  const DeviceProfile& profile = executable.profile;
  const Tile& tile = compiled.tiles[index];
  const PipelineStatistics& statistics = compiled.pipelines[index]->statistics;
  const Footprint footprint =
      kernel.kind->footprint(problem_of(kernel, executable.bucket), tile, profile);
  return {{"variant", kernel.kind->variant(kernel, tile)},
          {"tile",
           {{"threads", tile.threads},
            {"rows", tile.rows},
            {"columns", tile.columns},
            {"depth", tile.depth},
            {"row_units", tile.row_units},
            {"column_units", tile.column_units},
            {"depth_units", tile.depth_units},
            {"prefetch", tile.prefetch},
            {"copies", tile.copies},
            {"passes", tile.passes},
            {"in_fragments", tile.in_fragments}}},
          {"registers", footprint.registers},
          {"multiplies_per_load", footprint.multiplies_per_load},
          {"subgroup_size",
           kernel.kind->uses_subgroups(kernel, tile, profile) ? profile.subgroup_size : 0},
          {"spills", spills_in(statistics)},
          {"statistics", statistics}};
}

void print_pipelines(const std::vector<std::string>& words) {
  Options options{.device = "0"};
  for (size_t i = 1; i < words.size(); i += 2) set_option(options, words[i], {words.at(i + 1)});
  const vulkan::Adapter& adapter = *choose_adapter(options);
  const Executable executable = compile(read_program(Source(words.at(0)), ""),
                                        profile_for(adapter, options), {words[0], options});
  const CommandList commands = commands_for(executable, executable.tiles, executable.bucket);
  PipelineCache cache;
  const CompileTiles compile_with = [&](const std::vector<Tile>& tiles) {
    return cache.get(vulkan::Device::open(adapter), executable, tiles, commands);
  };
  const CompiledTiles first{executable.tiles, compile_with(executable.tiles)};
  const CompiledTiles kept =
      compile_without_spills(executable, executable.bucket, first.tiles, compile_with);
  std::set<const vulkan::Pipeline*> seen;
  for (const int index : executable.schedule.running_order(executable.bucket)) {
    if (!seen.insert(first.pipelines[index].get()).second) continue;
    const Json line{
        {"problem", name_of(problem_of(executable.schedule.kernels[index], executable.bucket))},
        {"first", describe(executable, index, first)},
        {"kept", describe(executable, index, kept)}};
    fmt::print("{}\n", line.dump());
  }
}

}  // namespace
}  // namespace pumice

int main(int count, char** words) try {
  pumice::print_pipelines({words + 1, words + count});
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
