#include "runtime/blueprint.h"

#include <algorithm>
#include <cmath>

#include "ops/executorch.h"
#include "runtime/devices.h"
#include "runtime/storage.h"

namespace pumice {
namespace {

TensorInfo info_of(const std::string& name, const TensorType& type) {
  TensorInfo info{name, type.dtype};
  for (const Expr& size : type.shape) info.shape.push_back(size.is_constant() ? size.offset() : -1);
  return info;
}

// One line for each kind of op and reason, with its first place in the model.
std::string list_ops(const std::vector<SourceOp>& ops, const std::map<int, std::string>& reasons) {
  std::map<std::pair<std::string, std::string>, std::vector<int>> kinds;
  for (const auto& [op, reason] : reasons)
    kinds[{ops[op].target, reason.substr(0, reason.find(';'))}].push_back(op);
  std::string text;
  for (const auto& [kind, members] : kinds) {
    text += fmt::format("\n  {}: {}", describe(ops[members[0]]), reasons.at(members[0]));
    if (members.size() > 1) text += fmt::format(" (and {} more like it)", members.size() - 1);
  }
  return text;
}

}  // namespace

Blueprint::Blueprint(const std::filesystem::path& path, const Options& options,
                     std::optional<DeviceProfile> profile)
    : Blueprint(path.string(), read_program(path, options.method), options, std::move(profile)) {}

Blueprint::Blueprint(std::string name, SourceProgram program, Options options,
                     std::optional<DeviceProfile> profile)
    : name_(std::move(name)),
      options_(std::move(options)),
      program_(std::make_shared<SourceProgram>(ops::settle_sizes(std::move(program)))),
      lowered_(naming_file(name_, [&] { return ops::lower(*program_); })),
      uses_gpu_(profile.has_value()),
      profile_(std::move(profile).value_or(DeviceProfile())) {
  if (program_->prefers_half) options_.precision = Precision::Fp16;
  storage_ = storage_for(program_->ops, options_);
  const Filters filters{options_.nn_module_blocklist,   options_.nn_module_allowlist,
                        options_.module_path_blocklist, options_.module_path_allowlist,
                        options_.operator_blocklist,    options_.operator_allowlist};
  std::vector<std::string> warnings;
  Fallbacks filtered = apply_filters(program_->ops, filters, warnings);
  for (const std::string& warning : warnings) note(options_, warning);
  if (uses_gpu_) tuned_ = read_tuning(options_, profile_);
  place(std::move(filtered));
}

Blueprint::Blueprint(const Blueprint& outer, const Graph& body)
    : name_(outer.name_),
      options_(outer.options_),
      program_(outer.program_),
      lowered_{body, {}, outer.lowered_.unsupported},
      uses_gpu_(outer.uses_gpu_),
      profile_(outer.profile_),
      storage_(outer.storage_),
      tuned_(outer.tuned_) {
  place(outer.fallbacks_);
}

void Blueprint::place(Fallbacks filtered) {
  fallbacks_ = find_cpu_only_ops(lowered_.graph);
  for (const auto& [op, reason] : lowered_.unsupported) fallbacks_[op] = {reason, "", true};
  const Fallback everything =
      options_.compute_units == ComputeUnits::CpuOnly
          ? Fallback{"compute_units is cpu_only", "set compute_units to all"}
          : Fallback{"there is no GPU", "install a Vulkan driver, or name a device"};
  for (int op = 0; !uses_gpu_ && op < std::ssize(program_->ops); ++op)
    fallbacks_.try_emplace(op, everything);
  fallbacks_.merge(filtered);
  compile();

  const std::vector<bool> live = lowered_.graph.live();
  for (NodeId id = 0; id < lowered_.graph.size(); ++id) {
    const auto* loop = lowered_.graph[id].as<prim::Loop>();
    if (!loop || !live[id] || (!bodies_.empty() && bodies_.back().first == loop->body.get()))
      continue;
    bodies_.emplace_back(loop->body.get(), std::make_shared<Blueprint>(*this, *loop->body));
  }
}

std::vector<TensorInfo> Blueprint::inputs() const {
  std::vector<TensorInfo> all;
  for (const UserInput& input : program_->inputs) all.push_back(info_of(input.name, input.type));
  return all;
}

std::vector<TensorInfo> Blueprint::outputs() const {
  std::vector<TensorInfo> all;
  for (const std::string& name : program_->output_names) {
    all.push_back(info_of(name, lowered_.graph[lowered_.graph.outputs[all.size()]].type));
  }
  return all;
}

void Blueprint::compile() {
  for (;;) {
    try {
      assign_units(lowered_.graph, fallbacks_);
      Graph graph = uses_gpu_ ? passes::optimize(lowered_.graph, profile_, storage_)
                              : passes::quantize_weights(passes::share_duplicates(lowered_.graph),
                                                         storage_, false);
      Schedule schedule = make_schedule(graph, profile_, restrictions_);
      // This, and choosing tiles, finds the kernels that do not fit the device.
      plan_memory(schedule, profile_, program_->example_sizes());
      compilation_ =
          std::make_shared<Compilation>(Compilation{std::move(graph), std::move(schedule)});
      tiles_for(program_->example_sizes());
      return;
    } catch (const KernelsRejected& rejected) {
      restrict(rejected);
    }
  }
}

void Blueprint::restrict(const KernelsRejected& rejected) {
  std::map<int, std::string> reasons;
  for (const Rejection& rejection : rejected.rejections) {
    for (const int op : rejection.ops) reasons.try_emplace(op, rejection.reason);
  }
  chosen_.clear();  // A tuned tile may be what was rejected.
  bool changed = false;
  for (const auto& [op, reason] : reasons) {
    changed |=
        restrictions_.base_tier_ops.insert(op).second ||
        restrictions_.unfused_ops.insert(op).second ||
        fallbacks_.try_emplace(op, Fallback{"no kernel could be made: " + reason, "", true}).second;
    restrictions_.reasons[op] = reason;
  }
  if (!changed) fail<DeviceError>("{} cannot run on this device: {}", name_, rejected.what());
}

void Blueprint::demote(const KernelsRejected& rejected) {
  restrict(rejected);
  compile();
}

std::string Blueprint::obstacle() const {
  if (!lowered_.unsupported.empty()) {
    return fmt::format("{} has ops that cannot run:{}", name_,
                       list_ops(program_->ops, lowered_.unsupported));
  }
  if (options_.compute_units != ComputeUnits::GpuOnly) return {};
  const Graph& graph = compilation_->graph;
  const std::vector<bool> live = graph.live();
  std::map<int, std::string> on_cpu;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id] || !graph[id].computes() || graph[id].origin.unit != Unit::Cpu ||
        graph[id].is<prim::Loop>())
      continue;
    for (const int op : graph[id].origin.ops) on_cpu[op] = fallbacks_.at(op).reason;
  }
  for (const auto& [source, body] : bodies_) {
    if (std::string inner = body->obstacle(); on_cpu.empty() && !inner.empty()) return inner;
  }
  if (on_cpu.empty()) return {};
  return fmt::format("compute_units is gpu_only, but {} has ops that would run on the CPU:{}",
                     name_, list_ops(program_->ops, on_cpu));
}

Sizes Blueprint::bucket_of(const Sizes& sizes) const {
  // By the product of the dynamic sizes: each bucket's upper end, and what stands for it.
  constexpr std::array<std::pair<double, double>, 4> kBuckets{
      {{4, 1}, {48, 16}, {320, 128}, {INFINITY, 512}}};
  const auto bucket = [&](const Sizes& values) {
    double product = 1;
    for (const int64_t value : values) product *= static_cast<double>(value);
    return std::ranges::find_if(kBuckets,
                                [&](const auto& range) { return product <= range.first; });
  };
  Sizes typical = program_->example_sizes();
  if (bucket(sizes) == bucket(typical)) return typical;
  double remaining = bucket(sizes)->second;
  for (size_t i = 0; i < typical.size(); ++i) {
    const double share = std::pow(remaining, 1.0 / static_cast<double>(typical.size() - i));
    typical[i] = std::clamp<int64_t>(std::llround(share), program_->symbols[i].min,
                                     program_->symbols[i].max);
    remaining /= static_cast<double>(typical[i]);
  }
  return typical;
}

std::string Blueprint::rule_for(const Kernel& kernel, const Tile& tile, const Sizes& bucket) const {
  const auto tuned = tuned_.find(problem_name(kernel, bucket));
  return tuned != tuned_.end() && tuned->second == tile ? "tuned on this device"
                                                        : rule_name(kernel, profile_);
}

std::vector<Tile> Blueprint::tiles_for(const Sizes& bucket) const {
  std::vector<Tile> tiles;
  std::vector<Rejection> rejections;
  for (const Kernel& kernel : compilation_->schedule.kernels) {
    try {
      const std::string problem = problem_name(kernel, bucket);
      if (!chosen_.contains(problem)) {
        const std::vector<Tile> ranked = rank_tiles(kernel, profile_, bucket);
        const auto tuned = tuned_.find(problem);
        const bool is_usable = tuned != tuned_.end() &&
                               std::ranges::count(ranked, tuned->second) != 0 &&
                               restrictions_.reasons.empty();
        chosen_[problem] = is_usable ? tuned->second : ranked.at(0);
      }
      tiles.push_back(chosen_.at(problem));
    } catch (const Error& error) {
      rejections.push_back({kernel.ops, error.what()});
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return tiles;
}

}  // namespace pumice
