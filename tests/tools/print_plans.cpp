// Prints all that the compiler decides for a model, for tests/snapshot.py.
//
//   pumice_print_plans MODEL
//
// It covers each built-in target, precision, weight format and size bucket. A plan or a shader is
// printed as its hash.
#include "compiler/compile.h"
#include "compiler/specialize.h"
#include "device/targets.h"
#include "frontends/program_file.h"
#include "reports/plan.h"
#include "runtime/option_names.h"

namespace pumice {
namespace {

size_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

// The example's sizes, and those that stand for each other bucket.
std::set<Sizes> buckets_of(const Executable& executable) {
  std::set<Sizes> buckets{executable.example_sizes()};
  for (const int64_t size : {1, 16, 128, 512}) {
    Sizes sizes(buckets.begin()->size(), 1);
    if (!sizes.empty()) sizes[0] = size;
    buckets.insert(bucket_of(executable, sizes));
  }
  return buckets;
}

void print_kernels(const Executable& executable, const Sizes& sizes) {
  const std::vector<Tile> tiles = tiles_for(executable, sizes);
  const CommandList commands = commands_for(executable, tiles, sizes);
  const std::vector<Shader> shaders = shaders_for(executable, tiles, commands);
  auto shader = shaders.begin();
  fmt::print("  at {}: {} bytes\n", sizes, total_of(commands.activation_allocations));
  for (const CommandStage& stage : commands.stages) {
    for (const Dispatch& dispatch : stage.dispatches) {
      const Kernel& kernel = executable.schedule.kernels[dispatch.kernel];
      const Tile& tile = tiles[dispatch.kernel];
      fmt::print("    {}{}, {} workgroups, shader {:x}, constants {}, bindings",
                 dispatch.needs_barrier ? "barrier, " : "", kernel.kind->variant(kernel, tile),
                 dispatch.workgroups, hash_of(shader++->source), dispatch.push_constants);
      for (const Range& range : joined(dispatch.bindings, dispatch.addresses)) {
        fmt::print(" {}.{}@{}+{}", static_cast<int>(range.arena), range.allocation, range.offset,
                   range.bytes);
      }
      fmt::print("\n");
    }
  }
  for (const auto& [source, body] : executable.bodies) print_kernels(*body, sizes);
}

void print_plan(const Source& source, const Options& options) try {
  fmt::print("  plan {:x}\n", hash_of(reports::plan_file(source, options).plan.json()));
  const Executable executable = compile(read_program(source, ""), load_target(options.target),
                                        {source.model().path.string(), options});
  for (const Sizes& sizes : buckets_of(executable)) print_kernels(executable, sizes);
} catch (const std::exception& error) {
  fmt::print("  refused: {}\n", error.what());
}

void print_plans(const Source& source) {
  constexpr std::array<std::array<const char*, 2>, 4> kForms{
      {{"model", "model"}, {"fp16", "model"}, {"model", "int8"}, {"fp16", "int4"}}};
  for (const DeviceProfile& target : built_in_targets()) {
    for (const auto& [precision, weights] : kForms) {
      fmt::print("{}, precision {}, weights {}\n", target.name, precision, weights);
      Options options{.target = target.name};
      options.on_note = [](const std::string& note) { fmt::print("  note: {}\n", note); };
      set_option(options, "precision", {precision});
      set_option(options, "weights", {weights});
      print_plan(source, options);
    }
  }
}

}  // namespace
}  // namespace pumice

int main(int count, char** words) {
  if (count != 2) return 2;
  pumice::print_plans(pumice::Source(words[1]));
}
