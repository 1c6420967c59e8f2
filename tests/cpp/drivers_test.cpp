// What is done for drivers that spill registers, and for their watchdogs.
#include <gtest/gtest.h>

#include "compiler/compile.h"
#include "compiler/specialize.h"
#include "kernels/probes/probes.h"
#include "programs.h"
#include "runtime/devices.h"
#include "runtime/session.h"

namespace pumice {
namespace {

const vulkan::Adapter& first_adapter() { return *choose_adapter({.device = "0"}); }

// `target` on the inputs and then `settings`, with the last of its `results` as the answer.
SourceProgram one_op(const char* target, const std::vector<UserInput>& inputs,
                     const std::vector<Argument>& settings = {}, int results = 1) {
  SourceProgram program;
  program.inputs = inputs;
  std::vector<Argument> arguments;
  for (const UserInput& input : inputs) {
    program.graph.inputs.push_back(input.name);
    arguments.push_back(value(input.name.c_str()));
  }
  add_op(program, "result", target, joined(arguments, settings));
  program.ops.back().outputs.insert(program.ops.back().outputs.begin(), results - 1, "unused");
  program.graph.outputs = {value("result")};
  program.output_targets = {""};
  program.output_names = {"result"};
  return program;
}

// A large product, under a driver that spills with more registers than it is given.
struct Spills : testing::Test {
  static Executable product(const TunedTiles& tuned = {}) {
    const TensorType square{DType::Float32, {2048, 2048}};
    return compile(one_op("aten.mm.default", {{"a", square}, {"b", square}}),
                   load_target("amd-rdna3"), {.tuned = tuned});
  }

  double registers_of(const Tile& tile) const {
    return problem.kind->footprint(problem, tile, executable.profile).registers;
  }

  Tile tile_kept_with(double registers) {
    const CompiledTiles kept = compile_without_spills(
        executable, executable.bucket, executable.tiles, [&](const std::vector<Tile>& tiles) {
          const auto pipeline = std::make_shared<vulkan::Pipeline>(*device, halves_probe_shader());
          pipeline->statistics = {{"Spills", std::max(registers_of(tiles.at(0)) - registers, 0.0)}};
          compiled[pipeline] = tiles[0];
          return vulkan::Pipelines{pipeline};
        });
    EXPECT_EQ(compiled.at(kept.pipelines.at(0)), kept.tiles.at(0));
    return kept.tiles[0];
  }

  std::shared_ptr<vulkan::Device> device = vulkan::Device::open(first_adapter());
  Executable executable = product();
  Problem problem = problem_of(executable.schedule.kernels.at(0), executable.bucket);
  Tile first = executable.tiles.at(0);
  std::map<std::shared_ptr<const vulkan::Pipeline>, Tile> compiled;
};

TEST_F(Spills, ATileThatFitsIsCompiledOnce) {
  EXPECT_EQ(tile_kept_with(registers_of(first)), first);
  EXPECT_EQ(compiled.size(), 1);
}

TEST_F(Spills, TheNextTileThatFitsTakesItsPlace) {
  const double room = 0.7 * registers_of(first);
  EXPECT_LE(registers_of(tile_kept_with(room)), room);
}

TEST_F(Spills, WhereAllSpillTheFirstStays) {
  EXPECT_EQ(tile_kept_with(0), first);
  EXPECT_EQ(compiled.size(), 4);
}

TEST_F(Spills, ATunedTileStays) {
  executable = product({{name_of(problem), first}});
  EXPECT_EQ(tile_kept_with(0.9 * registers_of(first)), first);
}

// How often a call on zeros lets the device run dry, where it may be given this much work at once.
int64_t submissions_for(SourceProgram program, double budget) {
  std::vector<Array> inputs;
  for (const UserInput& input : program.inputs) {
    inputs.push_back(Array::allocate(input.type.dtype, evaluate(input.type.shape, {})));
    std::fill_n(inputs.back().data, inputs.back().nbytes(), std::byte{0});
  }
  DeviceProfile profile = first_adapter().profile;
  profile.cores = 8;
  profile.tuning.flops_per_submission = budget;
  int64_t submissions = 0;
  Session("model", std::move(program), {}, &first_adapter(), profile)
      .run(inputs, {}, [&](const Inspection& call) {
        submissions = std::ranges::count_if(call.gpu->recordings()[0]->submissions(),
                                            &vulkan::Submission::is_awaited);
      });
  return submissions;
}

TEST(Watchdog, AGatherCountsThoughItDoesNoArithmetic) {
  const SourceProgram gather = one_op(
      "aten.take.default", {{"table", {DType::Float32, {64}}}, {"at", {DType::Int64, {1 << 18}}}});
  EXPECT_EQ(submissions_for(gather, 1e10), 1);
  // Its transfers alone would take two.
  EXPECT_GT(submissions_for(gather, 4e7), 3);
}

TEST(Watchdog, ALargeTransferIsCut) {
  const SourceProgram gather = one_op(
      "aten.take.default", {{"table", {DType::Float32, {1 << 22}}}, {"at", {DType::Int64, {4}}}});
  EXPECT_GE(submissions_for(gather, kWorkPerByte * (2 << 20)), 8);
}

TEST(Watchdog, ASortCountsAllItsRounds) {
  const auto rows = [](const char* target, int results) {
    return one_op(target, {{"x", {DType::Float32, {64, 1024}}}}, {{int64_t{1}}}, results);
  };
  EXPECT_EQ(submissions_for(rows("aten.amax.default", 1), 2e8), 1);
  EXPECT_GT(submissions_for(rows("aten.sort.default", 2), 2e8), 4);
}

}  // namespace
}  // namespace pumice
