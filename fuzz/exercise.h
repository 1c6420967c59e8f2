#pragma once

#include <algorithm>

#include "backends/cpu/blocks.h"
#include "backends/cpu/evaluate.h"
#include "base/bytes.h"
#include "ops/lower.h"

namespace pumice::fuzz {

/// The fuzzer's input as a file, aligned as one that has been read is.
inline Bytes as_file(const uint8_t* data, size_t size) {
  Bytes copy = Bytes::allocate(size);
  std::ranges::copy(std::as_bytes(std::span(data, size)), copy.data.begin());
  return copy;
}

/// Small numbers, most of which are valid as indices.
inline Array counting(DType dtype, const Extents& shape) {
  const Array values = Array::allocate(DType::Int64, shape);
  for (int64_t i = 0; i < values.size(); ++i) values.as<int64_t>()[i] = i % 3;
  return cpu::dense(values, dtype);
}

/// Lowers `program` and, if it is small and sure to end, runs it on the CPU. That shows a size or
/// a position that a lowering failed to check as a wild read. Throws Error.
inline void exercise(const SourceProgram& program) {
  constexpr int64_t kMostElements = 1 << 12;
  const ops::Lowered lowered = ops::lower(program);
  const Graph& graph = lowered.graph;
  const Sizes sizes = program.example_sizes();
  if (!lowered.unsupported.empty()) return;
  if (graph.broken_requirement(sizes)) return;
  cpu::Values values;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto is_large = [](const Expr& size) { return size.hint() > kMostElements; };
    if (node.is<prim::Loop>() || is_large(node.type.size()) ||
        std::ranges::any_of(node.type.shape, is_large)) {
      return;
    }
    if (node.is<prim::Input, prim::State>())
      values[id] = counting(node.type.dtype, evaluate(node.type.shape, sizes));
  }
  const std::vector<NodeId> results = graph.results();
  cpu::evaluate(graph, results, sizes, values);
  for (const NodeId id : results) cpu::copy_of(values.at(id));
}

}  // namespace pumice::fuzz
