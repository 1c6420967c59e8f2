// Each tensor gets a binding of its own where the device has enough, since exact ranges let the
// validation layers check every barrier. Otherwise neighbours in an arena share one.
#include "compiler/schedule/bindings.h"

#include <algorithm>
#include <limits>

#include "kernels/building/wide_integers.h"

namespace pumice {
namespace {

// The bytes that one binding of both would span; 0 where that is not known before a call. Weights
// that are sure to fit come before that, since sharing costs them no barrier.
std::optional<int64_t> cost_of_sharing(const Binding& a, const Binding& b,
                                       const std::vector<Buffer>& buffers, const Limits& limits) {
  const Buffer& first = buffers[a.buffers[0]];
  const Buffer& second = buffers[b.buffers[0]];
  if (first.arena != second.arena || first.allocation != second.allocation) return std::nullopt;
  if (first.arena == Arena::Activations) return a.writes == b.writes ? 0 : 1;
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
  for (const BufferId id : joined(a.buffers, b.buffers)) {
    begin = std::min(begin, buffers[id].offset);
    end = std::max(end, buffers[id].offset + buffers[id].type.nbytes().offset());
  }
  const bool is_free = first.arena == Arena::Weights && end - begin <= limits.binding_bytes / 2;
  return end - begin - (is_free ? limits.binding_bytes : 0);
}

void share_cheapest(std::vector<Binding>& bindings, const std::vector<Buffer>& buffers,
                    const Limits& limits) {
  std::optional<std::tuple<int64_t, size_t, size_t>> best;
  for (size_t i = 0; i < bindings.size(); ++i) {
    for (size_t j = i + 1; j < bindings.size(); ++j) {
      const auto cost = cost_of_sharing(bindings[i], bindings[j], buffers, limits);
      if (cost && (!best || *cost < std::get<0>(*best))) best = {*cost, i, j};
    }
  }
  if (!best) fail<DoesNotFit>("it needs more storage buffers than the device has");
  const auto [cost, kept, merged] = *best;
  bindings[kept] = {joined(bindings[kept].buffers, bindings[merged].buffers),
                    bindings[kept].reads || bindings[merged].reads,
                    bindings[kept].writes || bindings[merged].writes};
  bindings.erase(bindings.begin() + static_cast<std::ptrdiff_t>(merged));
}

void describe_accesses(Kernel& kernel, const std::vector<Buffer>& buffers,
                       const DeviceProfile& profile) {
  std::map<BufferId, std::vector<Expr*>> positions;
  const auto note = [&](BufferId id, Expr& position, bool is_indexed) {
    if (kernel.keeps_in_shared_memory(id)) return;
    if (!positions.contains(id)) kernel.accesses.push_back({id});
    positions[id].push_back(&position);
    std::ranges::find(kernel.accesses, id, &Access::buffer)->direct_uses += is_indexed ? 0 : 1;
    kernel.indexed_accesses += is_indexed ? 1 : 0;
  };
  for (Scalar& scalar : kernel.scalars) {
    if (scalar.kind == Scalar::Kind::Load)
      note(scalar.buffer, scalar.index, !scalar.inputs.empty());
  }
  for (Store& store : kernel.stores) note(store.buffer, store.offset, !store.checked.empty());

  for (Access& access : kernel.accesses) {
    const TensorType& type = buffers[access.buffer].type;
    int64_t first = std::numeric_limits<int64_t>::max();
    int64_t last = 0;
    for (const Expr* position : positions.at(access.buffer)) {
      first = std::min(first, std::max<int64_t>(position->min(), 0));
      last = std::max(last, position->max());
    }
    access.span = last - first + 1;
    if (first == 0 || first >= type.size().min()) continue;
    const auto width = static_cast<int64_t>(size_of(type.dtype));
    access.skipped_bytes = first * width / buffer_alignment(profile) * buffer_alignment(profile);
    for (Expr* position : positions.at(access.buffer))
      *position = *position - access.skipped_bytes / width;
  }
  for (const BufferId id : kernel.scratch) kernel.accesses.push_back({id});
}

void bind_tensors(Kernel& kernel, const std::vector<Buffer>& buffers,
                  const DeviceProfile& profile) {
  const std::vector<BufferId> reads = kernel.reads();
  const std::vector<BufferId> writes = kernel.writes();
  // In order of use, so that kernels that differ only in their tensors have the same shader.
  std::vector<BufferId> order;
  for (const Scalar& scalar : kernel.scalars) order.push_back(scalar.buffer);
  std::set<BufferId> seen{-1};
  for (const BufferId id : joined(order, writes)) {
    if (!seen.insert(id).second || kernel.keeps_in_shared_memory(id)) continue;
    kernel.bindings.push_back(
        {{id}, std::ranges::binary_search(reads, id), std::ranges::binary_search(writes, id)});
  }
  while (std::ssize(kernel.bindings) > profile.limits.storage_buffers)
    share_cheapest(kernel.bindings, buffers, profile.limits);
  for (const Binding& binding : kernel.bindings) {
    if (binding.buffers.size() > 1)
      kernel.pushed_offsets = joined(kernel.pushed_offsets, binding.buffers);
  }

  std::set<int> symbols;
  for (const Expr& extent :
       {kernel.batch, kernel.rows, kernel.columns, kernel.depth, kernel.keys, kernel.shares}) {
    collect_symbols(extent, symbols);
  }
  for (const Scalar& scalar : kernel.scalars) {
    collect_symbols(scalar.index, symbols);
    collect_symbols(scalar.guard, symbols);
  }
  for (const Store& store : kernel.stores) {
    collect_symbols(store.offset, symbols);
    collect_symbols(store.guard, symbols);
  }
  kernel.pushed_symbols.assign(symbols.begin(), symbols.end());
  if (kernel.push_constant_bytes() > profile.limits.push_constant_bytes)
    fail<DoesNotFit>("it needs more push constants than the device has");
  kernel.exact_integers = find_exact_integers(kernel);
}

}  // namespace

void bind_kernels(Schedule& schedule, const Graph& graph, const DeviceProfile& profile) {
  std::vector<Rejection> rejections;
  for (Kernel& kernel : schedule.kernels) {
    try {
      describe_accesses(kernel, schedule.buffers, profile);
      bind_tensors(kernel, schedule.buffers, profile);
    } catch (const Error& error) {
      rejections.emplace_back(kernel.ops.empty() ? graph[kernel.root].origin.ops : kernel.ops,
                              error);
    }
  }
  if (!rejections.empty()) throw KernelsRejected(std::move(rejections));
}

}  // namespace pumice
