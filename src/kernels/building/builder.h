#pragma once

#include "kernels/building/inliner.h"

namespace pumice {

/// A buffer that a kernel's root is written to, possibly under another shape.
struct Destination {
  BufferId buffer;
  /// The place in the buffer of each element of the root.
  Coordinates position;
  /// Whether the kernel may choose the buffer's dim order.
  bool any_order = false;
  /// A byproduct of the group, to be written in place of the root.
  NodeId byproduct = kNoNode;
  /// A scatter of the group, which says what is written and where.
  NodeId scatter = kNoNode;
};

using Destinations = std::vector<Destination>;

/// What a template builds a kernel from.
struct KernelBuilder {
  const Graph& graph;
  std::vector<Buffer>& buffers;
  BufferLookup lookup;
  Features features;
  int cores = 1;
  /// What a workgroup of any size has for its own use.
  int64_t shared_memory_bytes = Limits().shared_memory_bytes;
  /// A 32-bit counter for each core. They are 0 when a kernel starts, and it must leave them so.
  std::function<BufferId()> counters;

  Inliner inliner(const Group& group, Kernel& kernel) const {
    return {graph, group, buffers, lookup, kernel};
  }
  /// Writes `value`, which is the root at `coordinates`, and the byproducts.
  void add_stores(Kernel& kernel, Inliner& inliner, ScalarId value,
                  const Destinations& destinations, const Coordinates& coordinates) const;
  /// As many lanes as make 16 bytes of the narrowest tensor that is written or that `probe` reads,
  /// short of what would crowd registers.
  int widest_lanes(const Destinations& destinations, const Kernel& probe = {}) const;
};

/// Halves `most` until it divides `extent`.
int lanes_dividing(const Expr& extent, int most);
/// The position of an element when each value of index `id` stands for `lanes` of them.
Expr with_lanes(int id, const Expr& extent, int lanes);

}  // namespace pumice
