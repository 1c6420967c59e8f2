#pragma once

#include "kernels/inliner.h"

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
};

/// Makes the kernels for groups.
struct KernelBuilder {
  const Graph& graph;
  std::vector<Buffer>& buffers;
  BufferLookup lookup;
  Features features;

  Kernel build(const Group& group, const std::vector<Destination>& destinations) const;
  /// For a group whose anchor is a product with few rows. `norm`, if any, is the group of its first
  /// operand, which is then computed in this kernel.
  Kernel build_matrix_vector(Group group, const std::vector<Destination>& destinations,
                             const Group* norm) const;
  /// Writes the updates of a Scatter into a buffer that holds its base.
  Kernel build_scatter(NodeId scatter, BufferId target) const;
  /// Saves the elements of `log.state` that the Scatter would overwrite, with their positions.
  Kernel build_undo_log(NodeId scatter, const UndoLog& log) const;
  /// Computes any node's value, on behalf of `root`, into `target`.
  Kernel build_copy(NodeId root, NodeId source, BufferId target) const;

 private:
  Kernel build_rows(const Group& group, const std::vector<Destination>& destinations,
                    const std::function<ScalarId(Inliner&, const Coordinates&)>& compute,
                    const Shape& shape) const;
  Kernel build_scan_or_sort(const Group& group, const std::vector<Destination>& destinations) const;
  Kernel build_product(const Group& group, const std::vector<Destination>& destinations,
                       Kernel::Template kind) const;
};

}  // namespace pumice
