#include "compiler/executable.h"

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

std::vector<TensorInfo> Executable::inputs() const {
  std::vector<TensorInfo> all;
  for (const UserInput& input : program->inputs) all.push_back(info_of(input.name, input.type));
  return all;
}

std::vector<TensorInfo> Executable::outputs() const {
  std::vector<TensorInfo> all;
  for (const std::string& name : program->output_names) {
    TensorType type = lowered->graph[lowered->graph.outputs[all.size()]].type;
    if (lowered->complex_outputs.contains(all.size()))
      type = {complex_of(type.dtype), part(type.shape, 0, type.rank() - 1)};
    all.push_back(info_of(name, type));
  }
  return all;
}

bool Executable::folds_norms() const {
  return std::ranges::any_of(schedule.kernels, &Kernel::norm) ||
         std::ranges::any_of(bodies, [](const auto& body) { return body.second->folds_norms(); });
}

std::string Executable::obstacle() const {
  if (!lowered->unsupported.empty()) {
    return fmt::format(
        "{} has ops that cannot run:{}\nWrite them with ops that Pumice has, or register a "
        "decomposition of each and export with pumice.compile. With "
        "torch.compile(backend=\"pumice\"), they stay in PyTorch and the rest runs here",
        name, list_ops(program->ops, lowered->unsupported));
  }
  if (options.compute_units != ComputeUnits::GpuOnly) return {};
  const std::vector<bool> live = graph.live();
  std::map<int, std::string> on_cpu;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id] || !graph[id].computes() || graph[id].origin.unit != Unit::Cpu ||
        graph[id].is<prim::Loop>())
      continue;
    for (const int op : graph[id].origin.ops) on_cpu[op] = fallbacks.at(op).reason;
  }
  for (const auto& [source, body] : bodies) {
    if (std::string inner = body->obstacle(); on_cpu.empty() && !inner.empty()) return inner;
  }
  if (on_cpu.empty()) return {};
  return fmt::format("compute_units is gpu_only, but {} has ops that would run on the CPU:{}", name,
                     list_ops(program->ops, on_cpu));
}

}  // namespace pumice
