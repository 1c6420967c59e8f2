#include "runtime/pack.h"

#include <algorithm>

#include "backends/cpu/evaluate.h"
#include "base/os/paths.h"
#include "base/progress.h"
#include "compiler/compile.h"
#include "compiler/passes/layer_weights.h"
#include "frontends/packed_file.h"
#include "frontends/program_file.h"
#include "runtime/devices.h"
#include "runtime/named_tensors.h"

namespace pumice {
namespace {

// Compiling refuses what would not load.
std::vector<Executable> compile_for_packing(const Source& source, Options options) {
  const std::vector<std::string> names = methods_in(source);
  if (!options.method.empty() && names != std::vector{options.method})
    fail("pack keeps all the methods of a file. Choose one as the packed file is loaded");
  if (options.precision != Precision::Model)
    note(options, "a packed file keeps no precision. Give that option as it is loaded");
  options.compute_units = ComputeUnits::CpuOnly;
  std::vector<Executable> methods;
  for (const std::string& name : names) {
    const Executable& method =
        methods.emplace_back(compile(read_program(source, name), std::nullopt,
                                     {.name = utf8(source.model().path),
                                      .options = options,
                                      .notes_unmatched_entries = methods.empty()}));
    for (const std::string& text : method.notes) note(options, text);
    if (const std::string obstacle = method.obstacle(); !obstacle.empty()) throw Error(obstacle);
  }
  return methods;
}

// Methods share a tensor by its place or by its name.
bool is_written_by_any(const std::vector<Executable>& methods, const SourceProgram& program,
                       const std::string& input) {
  const auto name = program.payload_names.find(input);
  return std::ranges::any_of(methods, [&](const Executable& method) {
    return std::ranges::count(method.lowered->written, program.payloads.at(input)) != 0 ||
           (name != program.payload_names.end() && states_by_name(method).contains(name->second));
  });
}

// Gives the inputs whose weights it has written.
std::set<std::string> write_rounded_weights(const Executable& method,
                                            const std::vector<Executable>& methods,
                                            PackedFileWriter& writer) {
  const SourceProgram& program = *method.program;
  for (const auto& [input, weight] : program.coded_weights)
    writer.add_weight(program.name, input, weight);
  // The body of a loop is a graph of its own, which may read a weight in another way.
  if (method.storage.weight_bits == 0 || !method.bodies.empty()) return {};
  Graph graph = passes::group_products(method.lowered->graph);
  const std::vector<passes::LayerWeight> weights =
      passes::round_layer_weights(graph, method.storage);
  Progress progress("rounding weights", std::ssize(weights));
  cpu::LoadCache cache;
  std::set<std::string> inputs;
  for (const passes::LayerWeight& weight : weights) {
    progress.advance(1);
    if (!weight.is_payload) continue;
    CodedWeight coded{.format = weight.rounded.node().as<prim::Decode>()->format,
                      .type = weight.rounded.type(),
                      .is_transposed = weight.is_transposed};
    for (const NodeId plane : weight.rounded.node().inputs)
      coded.planes.emplace_back(cpu::evaluate_constant(graph, plane, &cache));
    if (weight.column_scales)
      coded.column_scales = cpu::evaluate_constant(graph, weight.column_scales->id, &cache);
    for (const auto& [input, payload] : program.payloads) {
      if (payload != graph[weight.source].as<prim::Constant>()->array ||
          is_written_by_any(methods, program, input))
        continue;
      coded.name = program.payload_names.contains(input) ? program.payload_names.at(input) : "";
      writer.add_weight(program.name, input, coded);
      inputs.insert(input);
    }
  }
  return inputs;
}

bool share_bytes(const Blob& a, const Blob& b) {
  return a.place().first == b.place().first &&
         std::max(a.offset(), b.offset()) < std::min(a.offset() + a.size(), b.offset() + b.size());
}

}  // namespace

uint64_t pack(const Source& given, const Options& options, const std::filesystem::path& path,
              os::Purpose purpose) {
  // Each weights file is opened once, so that all methods have the same places in it.
  Source source = given;
  for (const std::string& name : methods_in(given)) source = *read_program(source, name).source;
  for (const Source::File& file : source.files()) {
    if (std::error_code ignored; std::filesystem::equivalent(file.path, path, ignored))
      fail("{} is the model that is being packed. Give the packed file another name", utf8(path));
  }
  const std::vector<Executable> methods = compile_for_packing(source, options);
  if (methods.empty()) fail("{} has no method", utf8(source.model().path));
  const Options& chosen = methods[0].options;
  PackedFileWriter writer(path, purpose,
                          {chosen.weights, chosen.weight_group_size, chosen.weights_exempt_paths});
  std::vector<Blob> rounded;
  std::vector<Blob> kept;
  for (const Executable& method : methods) {
    const std::set<std::string> inputs =
        naming_file(method.name, [&] { return write_rounded_weights(method, methods, writer); });
    for (const auto& [input, payload] : method.program->payloads)
      (inputs.contains(input) ? rounded : kept).push_back(payload.bytes);
  }
  const Blob& model = source.model().bytes;
  const Source unpacked = is_packed_file(model) ? PackedFile(model).source() : source;
  for (const Source::File& file : unpacked.files()) {
    std::vector<Blob> unneeded = rounded;
    std::erase_if(unneeded, [&](const Blob& own) {
      return !share_bytes(own, file.bytes) ||
             std::ranges::any_of(kept, std::bind_front(share_bytes, own));
    });
    writer.add_file(file, std::move(unneeded));
  }
  return writer.commit();
}

}  // namespace pumice
