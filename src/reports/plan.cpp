// Reads a plan off what was compiled.
#include "reports/plan.h"

#include <algorithm>

#include "base/bytes.h"
#include "base/os/paths.h"
#include "compiler/compile.h"
#include "compiler/schedule/work.h"
#include "compiler/specialize.h"
#include "frontends/program_file.h"
#include "ir/weight_formats.h"
#include "reports/document.h"
#include "runtime/devices.h"
#include "runtime/tuning_file.h"

namespace pumice::reports {
namespace {

int64_t flops_of(const Graph& graph, const Node& node) {
  const auto input = [&](int position) -> const TensorType& {
    return graph[node.inputs[position]].type;
  };
  const int64_t size = node.type.size().hint();
  if (node.is<prim::Linalg>()) return size * input(0).shape.back().hint();
  if (node.is<prim::Matmul, prim::GroupedMatmul>()) return 2 * size * input(0).shape.back().hint();
  if (const auto* panels = node.as<prim::Panels>();
      panels && panels->kind == prim::Panels::Kind::Product)
    return 2 * size * input(0).shape.back().hint();
  if (node.is<prim::Convolution>()) return 2 * size * (input(1).size() / input(1).shape[0]).hint();
  if (node.is<prim::Attention>())
    return 2 * (size + input(0).size().hint()) * input(1).shape.end()[-2].hint();
  if (node.is<prim::Recurrence>())
    return 2 * input(0).size().hint() * node.type.shape.back().hint();
  if (node.is<prim::Reduce>()) return input(0).size().hint();
  return node.is<prim::Map, prim::Scan, prim::Sort, prim::Radix, prim::Search, prim::Regions>()
             ? size
             : 0;
}

// The constant, or the Decode, that a product or a lookup reads as its weights. Null if none.
const Node* weights_of(const Graph& graph, const Node& node) {
  if (!node.computes() ||
      !node.is<prim::Matmul, prim::GroupedMatmul, prim::Convolution, prim::Gather, prim::Panels>())
    return nullptr;
  const size_t position = node.is<prim::Panels>()   ? node.inputs.size() - 1
                          : node.is<prim::Gather>() ? 0
                                                    : 1;
  const Node& base = graph[graph.base_of(node.inputs[position])];
  const bool is_stored = base.is_constant && !base.is<prim::Literal, prim::Iota>();
  return (is_floating(base.type.dtype) || node.is<prim::Matmul>()) &&
                 (is_stored || base.is<prim::Decode>())
             ? &base
             : nullptr;
}

std::string format_of(const Graph& graph, const Node& node, const Node& weights) {
  if (const auto* panels = node.as<prim::Panels>(); panels && panels->format.packing)
    return to_string(panels->format);
  if (const auto* how = weights.as<prim::Decode>(); how && how->stays_coded)
    return to_string(how->format);
  const bool is_rounded =
      weights.stored_as_half || (weights.has_half_copy && node.multiplies_halves);
  return std::string(name_of(is_rounded ? graph.half_dtype : weights.type.dtype));
}

// What is known of one source op.
struct Facts {
  bool has_nodes = false;
  bool is_live = false;
  bool has_constants = false;
  bool has_views = false;
  bool has_weights = false;

  std::optional<std::string> weights;
  int64_t flops = 0;
  int64_t bytes = 0;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<int64_t> kernels;
  std::optional<Fallback> fallback;
};

class PlanWriter {
 public:
  /// With a `session`, the tiles are those that it runs.
  PlanWriter(const Executable& executable, const Session* session, std::string model,
             std::vector<Facts>& facts)
      : executable_(executable),
        session_(session),
        model_(std::move(model)),
        graph_(executable.graph),
        schedule_(executable.schedule),
        sizes_(executable.example_sizes()),
        ranked_(tiles_for(executable, sizes_)),
        tiles_(session ? session->tiles_of(executable, sizes_) : ranked_),
        memory_(commands_for(executable, tiles_, sizes_)),
        facts_(facts) {}

  /// Adds this model to a plan, which may hold others.
  void append_to(PlanReport& plan) {
    read_signatures(executable_.program->graph);
    PlannedModel model{model_};
    add_graph(plan, model.summary);
    for (int op = 0; op < std::ssize(facts_); ++op) {
      plan.ops.push_back(describe_op(op));
      ++(model.summary.*kOpCounts.at(static_cast<size_t>(plan.ops.back().unit)));
    }
    const auto amounts = amounts_of(model.summary);
    auto next = amounts.begin();
    plan.summary.for_each_field([&](std::string_view, int64_t& sum) { sum += (next++)->second; });
    if (const std::string& delegation = executable_.program->delegation; !delegation.empty())
      model.delegation = Document::parse(delegation).as<Delegation>();
    plan.models.push_back(std::move(model));
  }

 private:
  // The body of a loop counts once, after the graph that holds it.
  void add_graph(PlanReport& plan, PlanSummary& summary) {
    read_lowered_graph();
    read_weight_formats();
    const int64_t first_kernel = std::ssize(plan.kernels);
    add_kernels(plan.kernels, std::ssize(plan.ops));
    summary.dispatches += std::ssize(plan.kernels) - first_kernel;
    add_timeline(plan.timeline, summary, first_kernel);
    add_memory(summary);
    for (const auto& [source, body] : executable_.bodies)
      PlanWriter(*body, session_, model_, facts_).add_graph(plan, summary);
  }

  void read_lowered_graph() {
    const Graph& lowered = executable_.lowered->graph;
    const std::vector<bool> live = lowered.live();
    for (NodeId id = 0; id < lowered.size(); ++id) {
      const Node& node = lowered[id];
      if (node.origin.ops.empty()) continue;
      Facts& facts = facts_[node.origin.ops[0]];
      facts.has_nodes = true;
      if (!live[id]) continue;
      facts.is_live = true;
      facts.has_constants |= node.is_constant;
      facts.has_views |= node.is<prim::View>() && !node.is_constant;
      facts.has_weights |= weights_of(lowered, node) != nullptr;
      if (node.computes()) facts.flops += flops_of(lowered, node);
    }
  }

  void read_weight_formats() {
    const std::vector<bool> live = graph_.live();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      const Node* weights = live[id] ? weights_of(graph_, node) : nullptr;
      for (const int op : weights ? node.origin.ops : std::vector<int>()) {
        if (facts_[op].has_weights || !node.is<prim::Matmul, prim::Gather>())
          facts_[op].weights = format_of(graph_, node, *weights);
      }
    }
  }

  void read_signatures(const SourceGraph& source) {
    for (const int position : source.ops) {
      Facts& facts = facts_[position];
      const auto note_tensor = [&](const std::string& name, std::vector<std::string>& types) {
        const auto found = source.tensors.find(name);
        if (found == source.tensors.end()) return;
        const auto& [dtype, shape, strides, stand_in] = found->second;
        types.push_back(fmt::format("{}{}", dtype ? name_of(*dtype) : "unknown", shape));
        if (std::ranges::count(shape, -1) != 0) return;
        facts.bytes +=
            element_count(shape) * static_cast<int64_t>(size_of(dtype.value_or(DType::Float32)));
      };
      const std::function<void(const Argument&)> visit = [&](const Argument& argument) {
        if (const auto* reference = argument.as<Reference>())
          note_tensor(reference->name, facts.inputs);
        if (const auto* items = argument.as<Argument::List>()) std::ranges::for_each(*items, visit);
        if (const auto* nested = argument.as<std::shared_ptr<const SourceGraph>>())
          read_signatures(**nested);
      };
      const SourceOp& op = executable_.program->ops[position];
      for (const NamedArgument& given : op.arguments) visit(given.argument);
      for (const std::string& output : op.outputs) note_tensor(output, facts.outputs);
    }
  }

  // In the order in which they run.
  void add_kernels(std::vector<PlannedKernel>& kernels, int64_t first_op) {
    for (const CommandStage& stage : memory_.stages) {
      for (const Dispatch& dispatch : stage.dispatches) {
        const Kernel& kernel = schedule_.kernels[dispatch.kernel];
        const Tile& tile = tiles_[dispatch.kernel];
        std::vector<int64_t> ops;
        for (const int op : kernel.ops) {
          facts_[op].kernels.push_back(std::ssize(kernels));
          ops.push_back(first_op + op);
        }
        kernels.push_back({.id = std::ssize(kernels),
                           .variant = kernel.kind->variant(kernel, tile),
                           .rule = tile == ranked_[dispatch.kernel]
                                       ? rule_for(executable_, kernel, tile, sizes_)
                                       : "the driver spilled registers with a larger tile",
                           .problem = name_of(problem_of(kernel, sizes_)),
                           .ops = ops,
                           .workgroups = dispatch.workgroups,
                           .barrier = dispatch.needs_barrier,
                           .flops = kernel.flops.evaluate(sizes_),
                           .bytes = bytes_moved(kernel, schedule_, sizes_)});
      }
    }
  }

  // Follows a stage's results back to what was known before it.
  PlannedStep describe_cpu_work(const std::vector<NodeId>& results, std::vector<bool>& visited,
                                std::set<NodeId>& read) {
    std::set<int> ops;
    int64_t flops = 0;
    for (std::vector<NodeId> pending = results; !pending.empty();) {
      const NodeId id = graph_.base_of(pending.back());
      pending.pop_back();
      read.insert(id);
      const Node& node = graph_[id];
      if (visited[id] || !node.computes() || node.origin.unit != Unit::Cpu) continue;
      visited[id] = true;
      flops += flops_of(graph_, node);
      ops.insert(node.origin.ops.begin(), node.origin.ops.end());
      pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    }
    for (const int op : ops) {
      if (executable_.fallbacks.contains(op)) facts_[op].fallback = executable_.fallbacks.at(op);
    }
    return {.kind = "cpu", .model = model_, .ops = ops.size(), .flops = flops};
  }

  void add_timeline(std::vector<PlannedStep>& timeline, PlanSummary& summary,
                    int64_t first_kernel) {
    std::vector<bool> visited(graph_.size());
    std::vector<PlannedStep> cpu_work;
    for (const Stage& stage : schedule_.stages)
      cpu_work.push_back(describe_cpu_work(stage.cpu_results, visited, read_by_cpu_));
    for (size_t i = 0; i < schedule_.stages.size(); ++i) {
      const Stage& stage = schedule_.stages[i];
      const auto add_transfer = [&](const char* kind, const std::vector<BufferId>& buffers) {
        int64_t bytes = 0;
        for (const BufferId id : buffers) {
          const Buffer& buffer = schedule_.buffers[id];
          bytes += buffer.type.nbytes().hint();
          if (read_by_cpu_.contains(buffer.node) && !graph_[buffer.node].is<prim::Input>())
            summary.transfer_bytes += buffer.type.nbytes().hint();
        }
        if (!buffers.empty()) timeline.push_back({.kind = kind, .model = model_, .bytes = bytes});
      };
      if (cpu_work[i].ops != 0) timeline.push_back(cpu_work[i]);
      add_transfer("upload", stage.uploads);
      if (const std::vector<Dispatch>& dispatches = memory_.stages[i].dispatches;
          !dispatches.empty()) {
        int64_t flops = 0;
        for (const Dispatch& dispatch : dispatches)
          flops += schedule_.kernels[dispatch.kernel].flops.hint();
        timeline.push_back({.kind = "gpu",
                            .model = model_,
                            .first_kernel = first_kernel,
                            .dispatches = dispatches.size(),
                            .flops = flops});
        first_kernel += std::ssize(dispatches);
        ++summary.partitions;
      }
      add_transfer("download", stage.downloads);
    }
  }

  // With no GPU, the weights that are read, and the most that one primitive holds at once.
  void add_memory(PlanSummary& summary) const {
    int64_t weights = total_of(schedule_.weight_allocations);
    int64_t state = total_of(schedule_.state_allocations);
    int64_t activations = total_of(memory_.activation_allocations);
    for (const NodeId id : executable_.uses_gpu ? std::set<NodeId>() : read_by_cpu_) {
      const Node& node = graph_[id];
      int64_t bytes = node.is<prim::Literal, prim::Iota>() ? 0 : node.type.nbytes().hint();
      if (node.is<prim::State>() || node.is_constant) {
        (node.is_constant ? weights : state) += bytes;
        continue;
      }
      for (const NodeId input : node.inputs) {
        const Node& base = graph_[graph_.base_of(input)];
        bytes += base.is_constant ? 0 : base.type.nbytes().hint();
      }
      activations = std::max(activations, bytes);
    }
    const int64_t saved_state = total_of(schedule_.saved_state_bytes);
    summary.peak_bytes += weights + state + saved_state + activations;
    summary.weight_bytes += weights;
    summary.state_bytes += state;
    summary.saved_state_bytes += saved_state;
    summary.activation_bytes += activations;
    summary.live_activation_bytes += executable_.uses_gpu ? memory_.live_bytes : activations;
  }

  std::string why_folded(const SourceOp& op, const Facts& facts) const {
    if (op.target == "higher_order.while_loop") return "the host repeats its body";
    if (op.target.starts_with("higher_order.")) return "its graph is inlined";
    if (facts.outputs.empty()) return "it only computes or checks sizes";
    if (facts.has_nodes && !facts.is_live) return "its result is not used";
    if (facts.has_constants && !facts.has_views) return "it is constant, and computed at load";
    return "it is a view or a copy, done by the indexing of what reads it";
  }

  std::string remedy_for_unsupported(const SourceOp& op) const {
    if (!op.refusal.empty()) return "";
    return executable_.program->delegation.empty()
               ? "call run_decompositions() on the exported program before saving it, or replace "
                 "the op"
               : "save the model with torch.export.save instead, or replace the op";
  }

  PlannedOp describe_op(int position) const {
    const SourceOp& op = executable_.program->ops[position];
    const Facts& facts = facts_[position];
    PlannedOp entry{identity_of(op), model_};
    entry.kernels = facts.kernels;
    entry.weights = facts.weights;
    entry.inputs = facts.inputs;
    entry.outputs = facts.outputs;
    if (executable_.lowered->unsupported.contains(position)) {
      entry.unit = OpUnit::Unsupported;
      entry.reason = executable_.lowered->unsupported.at(position);
      entry.remedy = remedy_for_unsupported(op);
    } else if (!facts.kernels.empty()) {
      const auto& plainer = executable_.adjustments.restrictions.reasons;
      entry.unit = OpUnit::Gpu;
      entry.reason = plainer.contains(position)
                         ? "in a plainer kernel, because " + plainer.at(position)
                         : "the GPU can run it";
      entry.capable_units = {OpUnit::Gpu, OpUnit::Cpu};
    } else if (facts.fallback) {
      entry.unit = OpUnit::Cpu;
      entry.reason = facts.fallback->reason;
      entry.remedy = facts.fallback->remedy;
      if (!facts.fallback->necessary) entry.capable_units.push_back(OpUnit::Gpu);
      entry.capable_units.push_back(OpUnit::Cpu);
    } else {
      entry.reason = why_folded(op, facts);
    }
    if (entry.unit == OpUnit::Gpu || entry.unit == OpUnit::Cpu) {
      entry.flops = facts.flops;
      entry.bytes = facts.bytes;
    }
    return entry;
  }

  const Executable& executable_;
  const Session* session_;
  std::string model_;
  const Graph& graph_;
  const Schedule& schedule_;
  Sizes sizes_;
  std::vector<Tile> ranked_;
  std::vector<Tile> tiles_;
  CommandList memory_;
  std::vector<Facts>& facts_;
  std::set<NodeId> read_by_cpu_;  // or computed there
};

// The first model also gives the plan its heading.
void append_model(const Executable& executable, PlanReport& plan,
                  const Session* session = nullptr) {
  if (plan.models.empty()) {
    plan.file = executable.name;
    plan.device = executable.device_name();
    plan.precision =
        std::array{"model", "fp16", "bf16"}.at(static_cast<size_t>(executable.options.precision));
    plan.dynamic = !executable.program->symbols.empty();
  }
  std::vector<Facts> facts(executable.program->ops.size());
  PlanWriter(executable, session, executable.program->name, facts).append_to(plan);
}

Plan for_users(const PlanReport& plan) { return Plan(Document::of(plan).indented()); }

}  // namespace

PlanReport plan_report_of(const Session& session) {
  PlanReport plan;
  append_model(*session.usual_executable(), plan, &session);
  return plan;
}

Plan plan_of(const Session& session) { return for_users(plan_report_of(session)); }

FilePlan plan_file(const Source& source, const Options& options, const PlanObserver& observer) {
  std::optional<DeviceProfile> profile;
  if (!options.target.empty() && options.device.empty() &&
      options.compute_units != ComputeUnits::CpuOnly) {
    profile = load_target(options.target);
  } else if (const vulkan::Adapter* adapter = choose_adapter(options)) {
    profile = profile_for(*adapter, options);
  }
  const TunedTiles tuned = profile ? read_tuning(options, *profile) : TunedTiles();
  PlanReport plan;
  std::vector<std::string> obstacles;
  for (const std::string& method :
       options.method.empty() ? methods_in(source) : std::vector{options.method}) {
    const Executable executable = compile(read_program(source, method), profile,
                                          {.name = utf8(source.model().path),
                                           .options = options,
                                           .tuned = tuned,
                                           .prints_stages = observer.wants_stages});
    for (const std::string& text : executable.notes) note(options, text);
    if (observer.on_method) observer.on_method(executable);
    append_model(executable, plan);
    if (std::string obstacle = executable.obstacle(); !obstacle.empty())
      obstacles.push_back(std::move(obstacle));
  }
  return {plan, for_users(plan), fmt::format("{}", fmt::join(obstacles, "\n"))};
}

}  // namespace pumice::reports
