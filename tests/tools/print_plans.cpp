// Prints all that the compiler decides for a model, for tests/snapshot.py.
//
//   pumice_print_plans MODEL
//
// It covers each built-in target, precision, weight format and size bucket. A plan or a shader is
// printed as its hash.
#include "device/targets.h"
#include "kernels/glsl/shader.h"
#include "reports/plan.h"
#include "runtime/option_names.h"

namespace pumice {
namespace {

size_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

// The example's sizes, and those that stand for each other bucket.
std::set<Sizes> buckets_of(const Blueprint& blueprint) {
  std::set<Sizes> buckets{blueprint.program().example_sizes()};
  for (const int64_t size : {1, 16, 128, 512}) {
    Sizes sizes(buckets.begin()->size(), 1);
    if (!sizes.empty()) sizes[0] = size;
    buckets.insert(blueprint.bucket_of(sizes));
  }
  return buckets;
}

void print_kernels(const Blueprint& blueprint, const Sizes& sizes) {
  const Schedule& schedule = blueprint.compilation()->schedule;
  const MemoryPlan memory = plan_memory(schedule, blueprint.profile(), sizes);
  const std::vector<Tile> tiles = blueprint.tiles_for(sizes);
  fmt::print("  at {}: {} bytes\n", sizes, memory.activation_bytes);
  for (const std::vector<Dispatch>& dispatches : memory.stages) {
    for (const Dispatch& dispatch : dispatches) {
      const Kernel& kernel = schedule.kernels[dispatch.kernel];
      const Tile& tile = tiles[dispatch.kernel];
      const Shader shader =
          generate_shader(kernel, tile, schedule.buffers, blueprint.profile(), dispatch.is_wide);
      fmt::print("    {}{}, {} workgroups, shader {:x}, constants {}, bindings",
                 dispatch.needs_barrier ? "barrier, " : "", kernel.kind->variant(kernel, tile),
                 kernel.kind->grid(kernel, tile).evaluate(sizes), hash_of(shader.source),
                 dispatch.push_constants);
      for (const Range& range : dispatch.bindings) {
        fmt::print(" {}.{}@{}+{}", static_cast<int>(range.arena), range.allocation, range.offset,
                   range.bytes);
      }
      fmt::print("\n");
    }
  }
  for (const auto& [source, body] : blueprint.bodies()) print_kernels(*body, sizes);
}

void print_plan(const Source& source, const Options& options) try {
  fmt::print("  plan {:x}\n", hash_of(reports::plan_file(source, options).plan.json()));
  const Blueprint blueprint(source, options, load_target(options.target));
  for (const Sizes& sizes : buckets_of(blueprint)) print_kernels(blueprint, sizes);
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
