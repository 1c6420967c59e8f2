#include "compiler/schedule/resize.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <unordered_map>

#include "compiler/schedule/work.h"
#include "ir/deep_products.h"
#include "kernels/building/wide_integers.h"

namespace pumice {
namespace {

struct HashOfExprs {
  size_t operator()(const std::vector<Expr>& key) const {
    size_t hash = 0;
    for (const Expr& each : key) hash = hash_combine(hash, each.hash());
    return hash;
  }
};
template <typename Value>
using ByExprs = std::unordered_map<std::vector<Expr>, Value, HashOfExprs>;

// All that `push_sizes` and `work_of` read of a kernel.
std::vector<Expr> signature_of(const Kernel& kernel, const Schedule& schedule) {
  std::vector<Expr> all{kernel.batch,
                        kernel.rows,
                        kernel.columns,
                        kernel.depth,
                        kernel.flops,
                        kernel.lanes,
                        kernel.indexed_accesses,
                        std::ssize(kernel.operands),
                        std::ssize(kernel.accesses),
                        std::ssize(kernel.pushed_symbols)};
  // A sort's passes depend on its settings.
  if (!std::holds_alternative<prim::Matmul>(kernel.primitive) &&
      !std::holds_alternative<prim::Attention>(kernel.primitive))
    all.emplace_back(kernel.root);
  for (const Access& access : kernel.accesses) {
    const TensorType& type = schedule.buffers[access.buffer].type;
    all.insert(all.end(),
               {type.size(), static_cast<int64_t>(type.dtype), access.span, access.direct_uses});
  }
  return joined(all, kernel.pushed_symbols, kernel.exact_integers);
}

}  // namespace

TensorType room_for(TensorType type) {
  for (Expr& size : type.shape) {
    if (size.min() < 1 && !size.is_constant()) size = max(size, 1);
  }
  return type;
}

bool push_sizes(Dispatch& dispatch, const Schedule& schedule, const Sizes& sizes) {
  constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max() - (1 << 16);
  const Kernel& kernel = schedule.kernels[dispatch.kernel];
  for (const Access& access : kernel.accesses) {
    if (schedule.buffers[access.buffer].type.size_at(sizes) > kMostElements)
      fail<DoesNotFit>("a tensor has more elements than 32-bit indices reach");
  }
  for (const Expr* extent : {&kernel.batch, &kernel.rows, &kernel.columns, &kernel.depth}) {
    if (extent->evaluate(sizes) > kMostElements)
      fail<DoesNotFit>("it has more work than 32-bit indices reach");
  }
  if (kernel.is_short_enough.evaluate(sizes) == 0)
    fail<DoesNotFit>("its matrices are too large for one workgroup each");
  const bool is_product = kernel.anchor != kNoNode;
  if (is_product && !kernel.depth.is_constant() &&
      kernel.depth.evaluate(sizes) > kDeepestPlainProduct)
    fail<DoesNotFit>("a plain sum of so many products would lose precision");
  dispatch.push_constants.resize(1 + kernel.pushed_offsets.size());
  for (const int symbol : kernel.pushed_symbols) {
    if (!std::in_range<int32_t>(sizes.at(symbol)))
      fail<DoesNotFit>("it uses the number {}, which is beyond 32 bits", sizes[symbol]);
    dispatch.push_constants.push_back(static_cast<int32_t>(sizes[symbol]));
  }
  return needs_wide_integers(kernel, sizes);
}

void size_transfers(CommandStage& commands, const Schedule& schedule, const Sizes& sizes) {
  for (std::vector<Transfer>* transfers : {&commands.uploads, &commands.downloads}) {
    for (Transfer& transfer : *transfers)
      transfer.bytes = schedule.buffers[transfer.buffer].type.nbytes_at(sizes);
  }
  for (CommandStage::Undo& log : commands.undos)
    log.entries = schedule.buffers[log.positions].type.size_at(sizes);
}

Resizer::Resizer(const CommandList& plan, const Schedule& schedule, std::vector<Expr> grids)
    : schedule_(schedule), grids_(std::move(grids)) {
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage)
    stages_.push_back(demands_of(plan, stage));
}

Resizer::Demands Resizer::demands_of(const CommandList& plan, int index) const {
  const Stage& stage = schedule_.stages[index];
  Demands demands;
  std::vector<BufferId> used = joined(stage.uploads, stage.downloads);
  std::set<int> running;
  ByExprs<int> firsts;
  for (const Dispatch& dispatch : plan.stages[index].dispatches) {
    const Kernel& kernel = schedule_.kernels[dispatch.kernel];
    for (const Access& access : kernel.accesses) used.push_back(access.buffer);
    std::vector<Expr> signature = signature_of(kernel, schedule_);
    signature.push_back(grids_[dispatch.kernel]);
    const int position = static_cast<int>(demands.twins.size());
    demands.twins.push_back(firsts.try_emplace(std::move(signature), position).first->second);
    running.insert(dispatch.kernel);
  }
  ByExprs<int64_t> rooms;
  for (const BufferId id : used) {
    if (schedule_.buffers[id].arena != Arena::Activations) continue;
    const int64_t bytes = plan.buffers[id].bytes;
    int64_t& room =
        rooms.try_emplace({room_for(schedule_.buffers[id].type).nbytes()}, bytes).first->second;
    room = std::min(room, bytes);
  }
  for (const auto& [bytes, room] : rooms) demands.rooms.emplace_back(bytes[0], room);
  for (const int kernel : std::views::join(stage.levels)) {
    const std::pair condition(schedule_.kernels[kernel].condition, running.contains(kernel));
    if (std::ranges::count(demands.conditions, condition) == 0)
      demands.conditions.push_back(condition);
  }
  return demands;
}

bool Resizer::resize(CommandList& plan, const Sizes& sizes) const {
  return std::ranges::all_of(axis_range(0, static_cast<int>(stages_.size())),
                             [&](int stage) { return resize(plan, stage, sizes); });
}

bool Resizer::resize(CommandList& plan, int index, const Sizes& sizes) const try {
  const auto& [rooms, conditions, twins] = stages_[index];
  const auto fits = [&](const auto& room) { return room.first.evaluate(sizes) <= room.second; };
  const auto agrees = [&](const auto& each) {
    return (each.first.evaluate(sizes) != 0) == each.second;
  };
  if (!std::ranges::all_of(rooms, fits) || !std::ranges::all_of(conditions, agrees)) return false;
  CommandStage& stage = plan.stages[index];
  size_transfers(stage, schedule_, sizes);
  auto next = twins.begin();
  for (Dispatch& dispatch : stage.dispatches) {
    const Dispatch& twin = stage.dispatches[*next++];
    const Kernel& kernel = schedule_.kernels[twin.kernel];
    if (&twin == &dispatch) {
      if (push_sizes(dispatch, schedule_, sizes) != dispatch.reach.is_wide) return false;
      dispatch.workgroups = grids_[dispatch.kernel].evaluate(sizes);
      dispatch.work = work_of(kernel, schedule_, sizes);
      continue;
    }
    const auto symbols = std::ssize(kernel.pushed_symbols);
    std::copy(twin.push_constants.end() - symbols, twin.push_constants.end(),
              dispatch.push_constants.end() - symbols);
    dispatch.workgroups = twin.workgroups;
    dispatch.work = twin.work;
  }
  return true;
} catch (const DoesNotFit&) {
  return false;  // Planning anew says which kernels do not.
}

}  // namespace pumice
