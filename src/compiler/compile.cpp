#include "compiler/compile.h"

#include <algorithm>
#include <cmath>

#include "compiler/passes/pipeline.h"
#include "compiler/schedule/memory.h"
#include "compiler/specialize.h"
#include "compiler/storage.h"
#include "ops/executorch.h"

namespace pumice {
namespace {

void make_plainer(Executable& model, const KernelsRejected& rejected) {
  std::map<int, std::string> reasons;
  for (const Rejection& rejection : rejected.rejections) {
    for (const int op : rejection.ops) reasons.try_emplace(op, rejection.reason);
  }
  const auto fault = std::ranges::find_if(rejected.rejections, &Rejection::is_fault);
  const auto is_known = [&](int op) {
    const auto& known = model.adjustments.restrictions.reasons;
    return known.contains(op) && known.at(op) == fault->reason;
  };
  if (fault != rejected.rejections.end() && std::ranges::none_of(fault->ops, is_known)) {
    model.notes.push_back(
        fmt::format("{}: {} gets a slower kernel, because of a fault in Pumice or the "
                    "driver: {}",
                    model.name, describe_ops(*model.program, fault->ops), fault->reason));
  }

  Adjustments& plainer = model.adjustments;
  bool changed = false;
  for (const auto& [op, reason] : reasons) {
    changed |=
        plainer.restrictions.base_tier_ops.insert(op).second ||
        plainer.restrictions.unfused_ops.insert(op).second ||
        plainer.on_cpu.try_emplace(op, Fallback{"no kernel could be made: " + reason, "", true})
            .second;
    plainer.restrictions.reasons[op] = reason;
  }
  if (!changed) fail<DeviceError>("{} cannot run on this device: {}", model.name, rejected.what());
}

void choose_units(Executable& model) {
  model.fallbacks = find_cpu_only_ops(model.lowered->graph);
  for (const auto& [op, reason] : model.lowered->unsupported)
    model.fallbacks[op] = {reason, "", true};
  const bool is_chosen = model.options.compute_units == ComputeUnits::CpuOnly;
  Fallback everything =
      is_chosen ? Fallback{"compute_units is cpu_only", "set compute_units to all"}
                : Fallback{"there is no GPU", "install a Vulkan driver, or name a device"};
  if (model.options.device == "cpu")
    everything = {"the device is cpu", "name another device, or none"};
  for (int op = 0; !model.uses_gpu && op < std::ssize(model.program->ops); ++op)
    model.fallbacks.try_emplace(op, everything);
  model.fallbacks.insert(model.filtered.begin(), model.filtered.end());
  model.fallbacks.insert(model.adjustments.on_cpu.begin(), model.adjustments.on_cpu.end());
}

std::string list_source_ops(const SourceProgram& program) {
  std::string text;
  for (size_t op = 0; op < program.ops.size(); ++op)
    text += fmt::format("op {}: {}\n", op, describe(program.ops[op]));
  return text;
}

std::set<int> find_rounded_inputs(const Graph& graph) {
  std::set<int> positions;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* input = graph[id].as<prim::Input>();
    if (input && graph[id].stored_as_half) positions.insert(input->position);
  }
  return positions;
}

// Throws KernelsRejected.
void compile_as_adjusted(Executable& model, const Sizes& given, const Layout& placed) {
  const Sizes sizes = model.lowered->graph.with_measured(given);
  choose_units(model);
  passes::Settings settings = model.storage;
  settings.float32_ops.insert(model.adjustments.float32_ops.begin(),
                              model.adjustments.float32_ops.end());
  settings.float32_inputs = model.adjustments.float32_inputs;
  settings.folds_norms =
      !model.adjustments.keeps_norms && model.adjustments.restrictions.base_tier_ops.empty();
  settings.sizes = model.lowered->graph.with_measured(given, &MeasuredSize::large);
  Graph graph = model.lowered->graph;
  assign_units(graph, model.fallbacks);

  const auto print = [&](std::string_view stage, const auto& made) {
    if (model.prints_stages) model.printed_stages.emplace_back(stage, to_string(made));
  };
  if (model.prints_stages) model.printed_stages = {{"source", list_source_ops(*model.program)}};
  print("lowered", graph);
  model.graph = model.uses_gpu
                    ? passes::optimize_for_gpu(std::move(graph), model.profile, settings, print)
                    : passes::optimize_for_cpu(std::move(graph), settings, print);
  model.schedule =
      make_schedule(model.graph, model.profile, model.adjustments.restrictions, placed);
  print("kernels", model.schedule);
  model.rounded_inputs = find_rounded_inputs(model.graph);
  // These find the kernels that do not fit the device.
  plan_memory(model.schedule, model.profile, sizes);
  model.bucket = bucket_of(model, sizes);
  model.tiles = choose_tiles(model, model.bucket);
}

// All that `other` was compiled from.
Executable inputs_of(const Executable& other) {
  return {static_cast<const CompileOptions&>(other),
          other.program,
          other.lowered,
          other.uses_gpu,
          other.profile,
          other.storage,
          other.filtered};
}

Executable finish(Executable model, const Sizes& sizes, const Layout& placed);

void compile_bodies(Executable& model, const Sizes& sizes) {
  const Graph& graph = model.lowered->graph;
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* loop = graph[id].as<prim::Loop>();
    if (!loop || !live[id] ||
        (!model.bodies.empty() && model.bodies.back().first == loop->body.get()))
      continue;
    Executable body = inputs_of(model);
    body.adjustments.float32_inputs.clear();
    body.lowered = std::make_shared<ops::Lowered>(
        ops::Lowered{.graph = *loop->body, .unsupported = model.lowered->unsupported});
    model.bodies.emplace_back(loop->body.get(),
                              std::make_shared<Executable>(finish(std::move(body), sizes, {})));
    model.notes = joined(model.notes, model.bodies.back().second->notes);
  }
}

Executable finish(Executable model, const Sizes& sizes, const Layout& placed) {
  const auto rejection_with = [&](const Layout& layout) -> std::optional<KernelsRejected> {
    try {
      compile_as_adjusted(model, sizes, layout);
      return std::nullopt;
    } catch (const KernelsRejected& rejected) {
      return rejected;
    }
  };
  while (std::optional<KernelsRejected> rejected = rejection_with(placed)) {
    // Where bindings are few, a kernel may not reach weights that lie in several allocations.
    if (!placed.empty()) rejected = rejection_with({});
    if (!rejected) break;
    make_plainer(model, *rejected);
  }
  compile_bodies(model, part(sizes, 0, model.lowered->graph.first_measured_symbol));
  return model;
}

}  // namespace

Executable compile(SourceProgram program, const std::optional<DeviceProfile>& profile,
                   CompileOptions options, const Layout& placed) {
  Executable model{std::move(options)};
  model.program = std::make_shared<SourceProgram>(ops::settle_sizes(std::move(program)));
  model.lowered = std::make_shared<ops::Lowered>(
      naming_file(model.name, [&] { return ops::lower(*model.program, model.written_elsewhere); }));
  model.uses_gpu = profile.has_value();
  if (profile) model.profile = *profile;
  Options& chosen = model.options;
  if (chosen.concurrency < 1) fail("concurrency must be at least 1; it got {}", chosen.concurrency);
  // More than an even share, since each instance spends about half its time between kernels.
  model.profile.cores =
      static_cast<int>(std::ceil(model.profile.cores / std::sqrt(chosen.concurrency)));
  if (model.program->prefers_half && chosen.precision == Precision::Model)
    chosen.precision = Precision::Fp16;
  const std::optional<std::string> overruled = adopt_packing(model.program->packed_with, chosen);
  model.storage = storage_for(model.program->ops, chosen, model.notes);
  const Filters filters{chosen.nn_module_blocklist,   chosen.nn_module_allowlist,
                        chosen.module_path_blocklist, chosen.module_path_allowlist,
                        chosen.operator_blocklist,    chosen.operator_allowlist};
  model.filtered = apply_filters(model.program->ops, filters, model.notes);
  if (!model.notes_unmatched_entries) model.notes.clear();
  if (overruled) model.notes.push_back(fmt::format("{}: {}", model.name, *overruled));
  for (const std::string& note : model.lowered->notes)
    model.notes.push_back(fmt::format("{}: {}", model.name, note));
  if (profile && chosen.precision == Precision::Bf16 && !profile->features.bfloat16_matrices) {
    model.notes.push_back(fmt::format(
        "{} has no matrix units for bfloat16, so products read bfloat16 and multiply in float32{}",
        profile->name,
        profile->features.cooperative_matrix ? ". fp16 would use its matrix units" : ""));
  }
  const Sizes sizes = model.program->example_sizes();
  return finish(std::move(model), sizes, placed);
}

Executable demote(const Executable& other, const KernelsRejected& rejected, const Sizes& sizes,
                  const Layout& placed) {
  Executable model = inputs_of(other);
  make_plainer(model, rejected);
  return finish(std::move(model), sizes, placed);
}

Executable promote(const Executable& other, std::set<int> float32_ops, const Layout& placed) {
  Executable model = inputs_of(other);
  model.adjustments.float32_ops.merge(float32_ops);
  model.adjustments.keeps_norms = true;
  return finish(std::move(model), other.program->example_sizes(), placed);
}

Executable unround_inputs(const Executable& other, std::set<int> positions, const Layout& placed) {
  Executable model = inputs_of(other);
  model.adjustments.float32_inputs.merge(positions);
  return finish(std::move(model), other.program->example_sizes(), placed);
}

}  // namespace pumice
