#include "tools/timing/breakdown.h"

#include <algorithm>

#include "compiler/schedule/work.h"
#include "reports/plan.h"

namespace pumice::perf {

using Kind = Step::Kind;

Breakdown::Breakdown(const Session& session, const TimedCall& call, const Sizes& sizes)
    : plan_(reports::plan_report_of(session)), sizes_(sizes) {
  int next = 0;
  number_kernels(session, session.latest_executable(), next);
  std::map<std::tuple<Kind, const Executable*, std::vector<int>>, size_t> positions;
  for (size_t i = 0; i < call.steps.size(); ++i) {
    const Step& step = call.steps[i];
    if (step.kind == Kind::Submission || step.kind == Kind::Partition) continue;
    Step owner = step;
    if (step.kind == Kind::Gap) owner.kind = Kind::Kernel;
    const std::vector<int> key =
        step.kind == Kind::Cpu ? step.executable->graph[step.id].origin.ops : std::vector{step.id};
    const auto [at, is_new] =
        positions.try_emplace({owner.kind, step.executable, key}, items_.size());
    if (is_new) items_.push_back(new_item(owner));
    add(items_[at->second], step);
    if (step.kind != Kind::Gap) item_of_step_[i] = at->second;
  }
}

// As the plan numbers them.
void Breakdown::number_kernels(const Session& session, const Executable& executable, int& next) {
  const Schedule& schedule = executable.schedule;
  const std::vector<Tile> tiles = session.tiles_of(executable, sizes_);
  for (const int index : schedule.running_order(sizes_))
    kernels_[{&executable, index}] = {
        next++, schedule.kernels[index].kind->variant(schedule.kernels[index], tiles[index])};
  for (const auto& [source, body] : executable.bodies) number_kernels(session, *body, next);
}

Breakdown::Item Breakdown::new_item(const Step& step) const {
  const Graph& graph = step.executable->graph;
  const Schedule& schedule = step.executable->schedule;
  if (step.kind == Kind::Upload) return {step.kind, fmt::format("upload {}", step.id), "upload"};
  if (step.kind == Kind::Download)
    return {step.kind, fmt::format("download {}", step.id), "download"};
  Item item{step.kind, "copy", "cpu"};
  if (step.kind == Kind::Cpu) {
    item.ops = graph[step.id].origin.ops;
  } else {
    const KernelFacts& facts = kernels_.at({step.executable, step.id});
    item.ops = schedule.kernels[step.id].ops;
    item.kernel = facts.id;
    item.variant = facts.variant;
    item.uses_matrix_units = schedule.kernels[step.id].uses_matrix_units;
  }
  std::ranges::stable_sort(item.ops, std::greater(), [&](int op) { return flops_of(op); });
  if (!item.ops.empty()) item.name = plan_.ops[item.ops[0]].name;
  return item;
}

void Breakdown::add(Item& item, const Step& step) const {
  const Schedule& schedule = step.executable->schedule;
  if (step.kind == Kind::Gap) {
    item.gap += step.duration;
    return;
  }
  item.time += step.duration;
  ++item.calls;
  if (step.kind == Kind::Kernel) {
    const Kernel& kernel = schedule.kernels[step.id];
    item.flops += static_cast<double>(kernel.flops.evaluate(sizes_));
    item.bytes += static_cast<double>(bytes_moved(kernel, schedule, sizes_));
  } else if (step.kind != Kind::Cpu) {
    const Stage& stage = schedule.stages[step.id];
    for (const BufferId id : step.kind == Kind::Upload ? stage.uploads : stage.downloads)
      item.bytes += static_cast<double>(schedule.buffers[id].type.nbytes().evaluate(sizes_));
  }
}

const Breakdown::Item* Breakdown::item_of(size_t position) const {
  const auto found = item_of_step_.find(position);
  return found == item_of_step_.end() ? nullptr : &items_[found->second];
}

WorkLabel Breakdown::label_of(const Item& item) const {
  if (item.ops.empty()) return {.name = item.name, .variant = item.variant};
  const reports::PlannedOp& main_op = plan_.ops[item.ops[0]];
  return {item.name, main_op.op, main_op.module_path, item.variant};
}

std::vector<double> Breakdown::op_times() const {
  std::vector<double> times(plan_.ops.size());
  for (const Item& item : items_) {
    double total = 0;  // One more for each op, so that ops with no arithmetic share equally.
    for (const int op : item.ops) total += flops_of(op) + 1;
    for (const int op : item.ops) times[op] += item.time * (flops_of(op) + 1) / total;
  }
  return times;
}

}  // namespace pumice::perf
