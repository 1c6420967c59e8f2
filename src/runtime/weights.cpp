#include "runtime/weights.h"

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "backends/cpu/evaluate.h"
#include "backends/vulkan/transfers.h"
#include "compiler/passes/decoded_ranges.h"
#include "compiler/passes/folded_ranges.h"
#include "compiler/passes/half_precision.h"

namespace pumice {
namespace {

// The predecessor's own memory is taken unless an instance may still be reading it.
vulkan::SharedMemory memory_on(const std::shared_ptr<vulkan::Device>& device,
                               Allocation& allocation) {
  if (allocation.device == device.get()) return allocation.memory;
  const std::shared_ptr<Allocation>& old = allocation.predecessor;
  const bool inherits = old && old->device == device.get();
  std::map<int64_t, bool> loaded = inherits ? old->loaded : std::map<int64_t, bool>();
  for (const int64_t offset : allocation.replaced) loaded.erase(offset);
  if (inherits && old.use_count() == 1 && old->memory.use_count() == 1) {
    allocation.memory = old->memory;
  } else {
    allocation.memory = vulkan::make_shared_on<vulkan::Memory>(device, allocation.bytes,
                                                               vulkan::Memory::Place::Device);
    if (!loaded.empty()) vulkan::duplicate(*device, *old->memory, *allocation.memory);
  }
  allocation.device = device.get();
  allocation.loaded = std::move(loaded);
  allocation.predecessor = nullptr;
  allocation.replaced.clear();
  return allocation.memory;
}

Array evaluate_weight(const Executable& executable, NodeId id, cpu::LoadCache& cache) try {
  return cpu::evaluate_constant(executable.graph, id, &cache);
} catch (const cpu::NodeError& error) {
  const Node& node = executable.graph[error.node];
  if (!node.is<prim::Encode>() || node.origin.ops.empty()) throw;
  fail("{}: {}", describe_ops(*executable.program, node.origin.ops), error.what());
}

}  // namespace

std::shared_ptr<Allocation> successor_of(const std::shared_ptr<Allocation>& old,
                                         std::set<int64_t> replaced) {
  const auto next = std::make_shared<Allocation>(old->bytes);
  next->predecessor = old->predecessor ? old->predecessor : old;
  next->replaced = old->replaced;
  next->replaced.merge(replaced);
  return next;
}

void require_loadable(const Executable& executable, const Allocations& allocations) {
  const Graph& graph = executable.graph;
  std::vector<bool> is_read(graph.size());
  for (const Buffer& buffer : executable.schedule.buffers) {
    if (buffer.arena != Arena::Weights) continue;
    const Allocation& own = *allocations[buffer.allocation];
    const Allocation& loaded = own.predecessor ? *own.predecessor : own;
    if (!loaded.loaded.contains(buffer.offset) || own.replaced.contains(buffer.offset))
      is_read[buffer.node] = true;
  }
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    if (!is_read[id]) continue;
    for (const NodeId input : graph[id].inputs) is_read[input] = true;
    if (const auto* constant = graph[id].as<prim::Constant>()) constant->array.read();
  }
  cpu::LoadCache cache;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (is_read[id] && graph[id].is<prim::Encode>()) evaluate_weight(executable, id, cache);
  }
}

bool write_as(DType stored, const Array& value, std::byte* out, std::optional<cpu::Part> part) {
  if (value.dtype == DType::Float32 && stored == DType::Float16)
    return cpu::round_to_half(value, out, part);
  cpu::convert_into(value, stored, out, part);
  return true;
}

std::vector<vulkan::SharedMemory> load_weights(const std::shared_ptr<vulkan::Device>& device,
                                               const Executable& executable,
                                               const Allocations& allocations) {
  std::vector<vulkan::SharedMemory> memories;
  for (const auto& allocation : allocations)
    memories.push_back(allocation ? memory_on(device, *allocation) : nullptr);

  std::vector<const Buffer*> missing;
  std::vector<vulkan::Span> spans;
  for (const Buffer& buffer : executable.schedule.buffers) {
    if (buffer.arena != Arena::Weights ||
        allocations[buffer.allocation]->loaded.contains(buffer.offset))
      continue;
    missing.push_back(&buffer);
    spans.push_back(
        {memories[buffer.allocation].get(), buffer.offset, buffer.type.nbytes().offset()});
  }
  std::vector<bool> fit(missing.size(), true);
  cpu::LoadCache cache;
  const passes::DecodedRanges decoded(executable.graph, executable.storage);
  const passes::FoldedRanges folded(executable.graph);
  vulkan::upload(*device, spans, [&](size_t i, std::byte* out) {
    const Array value = evaluate_weight(executable, missing[i]->node, cache);
    fit[i] = write_as(missing[i]->type.dtype, value, out) &&
             decoded.fit_half(missing[i]->node, value, cache) &&
             folded.fit_half(missing[i]->node, value);
  });
  for (size_t i = 0; i < missing.size(); ++i)
    allocations[missing[i]->allocation]->loaded[missing[i]->offset] = fit[i];

  std::vector<NodeId> too_large;
  for (const Buffer& buffer : executable.schedule.buffers) {
    if (buffer.arena == Arena::Weights && !allocations[buffer.allocation]->loaded.at(buffer.offset))
      too_large.push_back(buffer.node);
  }
  if (too_large.empty()) return memories;
  const auto is_folded = [&](NodeId id) { return folded.contains(id); };
  if (std::set<int> ops = passes::products_that_round(executable.graph, too_large);
      !ops.empty() || std::ranges::any_of(too_large, is_folded))
    throw HalfOverflow(std::move(ops));
  return memories;
}

}  // namespace pumice
