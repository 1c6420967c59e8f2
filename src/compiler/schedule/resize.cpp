#include "compiler/schedule/resize.h"

#include <algorithm>
#include <limits>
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
  const bool is_product = kernel.anchor != kNoNode;
  if (is_product && !kernel.depth.is_constant() &&
      kernel.depth.evaluate(sizes) > kDeepestPlainProduct)
    fail<DoesNotFit>("a plain sum of so many products would lose precision");
  dispatch.push_constants.resize(1 + kernel.pushed_offsets.size());
  for (const int symbol : kernel.pushed_symbols)
    dispatch.push_constants.push_back(static_cast<int32_t>(sizes.at(symbol)));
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
  ByExprs<int64_t> rooms;
  for (size_t id = 0; id < plan.buffers.size(); ++id) {
    if (schedule.buffers[id].arena != Arena::Activations) continue;
    const int64_t bytes = plan.buffers[id].bytes;
    int64_t& room = rooms.try_emplace({schedule.buffers[id].type.nbytes()}, bytes).first->second;
    room = std::min(room, bytes);
  }
  for (const auto& [bytes, room] : rooms) rooms_.emplace_back(bytes[0], room);

  std::vector<bool> runs(schedule.kernels.size());
  ByExprs<std::pair<int, int>> firsts;
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
    int position = 0;
    for (const Dispatch& dispatch : plan.stages[stage].dispatches) {
      std::vector<Expr> signature = signature_of(schedule.kernels[dispatch.kernel], schedule);
      signature.push_back(grids_[dispatch.kernel]);
      twins_.push_back(firsts.try_emplace(std::move(signature), stage, position++).first->second);
      runs[dispatch.kernel] = true;
    }
  }
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::pair<Expr, bool> condition(schedule.kernels[index].condition, runs[index]);
    if (std::ranges::count(conditions_, condition) == 0) conditions_.push_back(condition);
  }
}

bool Resizer::resize(CommandList& plan, const Sizes& sizes) const try {
  const auto fits = [&](const auto& room) { return room.first.evaluate(sizes) <= room.second; };
  const auto agrees = [&](const auto& each) {
    return (each.first.evaluate(sizes) != 0) == each.second;
  };
  if (!std::ranges::all_of(rooms_, fits) || !std::ranges::all_of(conditions_, agrees)) return false;
  auto next = twins_.begin();
  for (CommandStage& stage : plan.stages) {
    size_transfers(stage, schedule_, sizes);
    for (Dispatch& dispatch : stage.dispatches) {
      const Dispatch& twin = plan.stages[next->first].dispatches[next->second];
      ++next;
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
  }
  return true;
} catch (const DoesNotFit&) {
  return false;  // Planning anew says which kernels do not.
}

}  // namespace pumice
