#include "runtime/blueprint.h"

#include <algorithm>
#include <cmath>

#include "compiler/passes/pipeline.h"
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

std::string describe_ops(const SourceProgram& program, const std::vector<int>& ops) {
  if (ops.empty()) return "a copy of a result";
  const std::string more =
      ops.size() > 1 ? fmt::format(" or one of {} ops fused with it", ops.size() - 1) : "";
  return describe(program.ops[ops[0]]) + more;
}

Blueprint::Blueprint(const Source& source, const Options& options,
                     std::optional<DeviceProfile> profile)
    : Blueprint(source.model().path.string(), read_program(source, options.method), options,
                std::move(profile)) {}

Blueprint::Blueprint(std::string name, SourceProgram program, Options options,
                     std::optional<DeviceProfile> profile)
    : name_(std::move(name)),
      options_(std::move(options)),
      program_(std::make_shared<SourceProgram>(ops::settle_sizes(std::move(program)))),
      lowered_(std::make_shared<ops::Lowered>(
          naming_file(name_, [&] { return ops::lower(*program_); }))),
      uses_gpu_(profile.has_value()),
      profile_(std::move(profile).value_or(DeviceProfile())) {
  if (program_->prefers_half) options_.precision = Precision::Fp16;
  storage_ = storage_for(program_->ops, options_);
  const Filters filters{options_.nn_module_blocklist,   options_.nn_module_allowlist,
                        options_.module_path_blocklist, options_.module_path_allowlist,
                        options_.operator_blocklist,    options_.operator_allowlist};
  std::vector<std::string> warnings;
  filtered_ = apply_filters(program_->ops, filters, warnings);
  for (const std::string& warning : warnings) note(options_, warning);
  if (uses_gpu_) tuned_ = read_tuning(options_, profile_);
  compile(program_->example_sizes());
}

Blueprint::Blueprint(const Blueprint& other, Adjustments adjustments, const Sizes& sizes)
    : Blueprint(other) {
  adjustments_ = std::move(adjustments);
  compile(sizes);
}

Blueprint::Blueprint(const Blueprint& outer, const Graph& body, const Sizes& sizes)
    : Blueprint(outer) {
  lowered_ = std::make_shared<ops::Lowered>(ops::Lowered{body, {}, outer.lowered_->unsupported});
  compile(sizes);
}

std::vector<TensorInfo> Blueprint::inputs() const {
  std::vector<TensorInfo> all;
  for (const UserInput& input : program_->inputs) all.push_back(info_of(input.name, input.type));
  return all;
}

std::vector<TensorInfo> Blueprint::outputs() const {
  std::vector<TensorInfo> all;
  for (const std::string& name : program_->output_names) {
    all.push_back(info_of(name, lowered_->graph[lowered_->graph.outputs[all.size()]].type));
  }
  return all;
}

void Blueprint::compile(const Sizes& sizes) {
  for (compilation_.reset(); !compilation_;) {
    try {
      compile_as_adjusted(sizes);
    } catch (const KernelsRejected& rejected) {
      compilation_.reset();
      adjustments_ = demoting(rejected);
    }
  }
  bodies_.clear();
  const Graph& graph = lowered_->graph;
  const std::vector<bool> live = graph.live();
  for (NodeId id = 0; id < graph.size(); ++id) {
    const auto* loop = graph[id].as<prim::Loop>();
    if (!loop || !live[id] || (!bodies_.empty() && bodies_.back().first == loop->body.get()))
      continue;
    bodies_.emplace_back(loop->body.get(), std::make_shared<Blueprint>(*this, *loop->body, sizes));
  }
}

void Blueprint::compile_as_adjusted(const Sizes& sizes) {
  fallbacks_ = find_cpu_only_ops(lowered_->graph);
  for (const auto& [op, reason] : lowered_->unsupported) fallbacks_[op] = {reason, "", true};
  const Fallback everything =
      options_.compute_units == ComputeUnits::CpuOnly
          ? Fallback{"compute_units is cpu_only", "set compute_units to all"}
          : Fallback{"there is no GPU", "install a Vulkan driver, or name a device"};
  for (int op = 0; !uses_gpu_ && op < std::ssize(program_->ops); ++op)
    fallbacks_.try_emplace(op, everything);
  fallbacks_.insert(filtered_.begin(), filtered_.end());
  fallbacks_.insert(adjustments_.on_cpu.begin(), adjustments_.on_cpu.end());

  passes::Settings settings = storage_;
  settings.float32_ops.insert(adjustments_.float32_ops.begin(), adjustments_.float32_ops.end());
  settings.sizes = sizes;
  Graph graph = lowered_->graph;
  assign_units(graph, fallbacks_);
  graph = uses_gpu_ ? passes::optimize_for_gpu(std::move(graph), profile_, settings, {})
                    : passes::optimize_for_cpu(std::move(graph), settings, {});
  Schedule schedule = make_schedule(graph, profile_, adjustments_.restrictions);
  compilation_ = std::make_shared<Compilation>(Compilation{std::move(graph), std::move(schedule)});
  // These find the kernels that do not fit the device.
  plan_memory(compilation_->schedule, profile_, sizes);
  tiles_for(bucket_of(sizes));
}

Adjustments Blueprint::demoting(const KernelsRejected& rejected) const {
  std::map<int, std::string> reasons;
  for (const Rejection& rejection : rejected.rejections) {
    for (const int op : rejection.ops) reasons.try_emplace(op, rejection.reason);
  }
  const auto fault = std::ranges::find_if(rejected.rejections, &Rejection::is_fault);
  const auto is_known = [&](int op) {
    const auto& known = adjustments_.restrictions.reasons;
    return known.contains(op) && known.at(op) == fault->reason;
  };
  if (fault != rejected.rejections.end() && std::ranges::none_of(fault->ops, is_known)) {
    note(options_, fmt::format("{}: {} gets a slower kernel, because of a fault in Pumice or the "
                               "driver: {}",
                               name_, describe_ops(*program_, fault->ops), fault->reason));
  }

  Adjustments plainer = adjustments_;
  bool changed = false;
  for (const auto& [op, reason] : reasons) {
    changed |=
        plainer.restrictions.base_tier_ops.insert(op).second ||
        plainer.restrictions.unfused_ops.insert(op).second ||
        plainer.on_cpu.try_emplace(op, Fallback{"no kernel could be made: " + reason, "", true})
            .second;
    plainer.restrictions.reasons[op] = reason;
  }
  if (!changed) fail<DeviceError>("{} cannot run on this device: {}", name_, rejected.what());
  return plainer;
}

std::string Blueprint::obstacle() const {
  if (!lowered_->unsupported.empty()) {
    return fmt::format("{} has ops that cannot run:{}", name_,
                       list_ops(program_->ops, lowered_->unsupported));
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
  return tuned_tile(tuned_, problem_of(kernel, bucket)) == tile
             ? "tuned on this device"
             : kernel.kind->rule(kernel, profile_);
}

const Tile& Blueprint::tile_for(const Kernel& kernel, const Sizes& bucket) const {
  const Problem problem = problem_of(kernel, bucket);
  if (!choices_.contains(problem)) {
    const std::vector<Tile> ranked = problem.kind->tiles(problem, profile_);
    std::optional<Tile> tuned = tuned_tile(tuned_, problem);
    if (tuned && std::ranges::count(ranked, *tuned) == 0) tuned.reset();
    choices_.emplace(problem, Choice{ranked.at(0), tuned});
  }
  const auto& [best, tuned] = choices_.at(problem);
  // The tuned tile may be what was rejected.
  const auto was_rejected = [&](int op) { return adjustments_.restrictions.reasons.contains(op); };
  return tuned && std::ranges::none_of(kernel.ops, was_rejected) ? *tuned : best;
}

std::vector<Tile> Blueprint::tiles_for(const Sizes& bucket) const {
  std::vector<Tile> tiles;
  std::vector<Rejection> rejections;
  for (const Kernel& kernel : compilation_->schedule.kernels) {
    try {
      tiles.push_back(tile_for(kernel, bucket));
    } catch (const Error& error) {
      rejections.emplace_back(kernel.ops, error);
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
  return tiles;
}

}  // namespace pumice
