#pragma once

#include <map>
#include <vector>

#include "ir/graph.h"

namespace pumice {

constexpr int kScatterLanes = 8;

/// What one kernel computes: a stored value, and all that is inlined into it.
struct Group {
  NodeId root;
  /// The node with a template of its own, of which the root is an elementwise function, if any.
  NodeId anchor = kNoNode;
  /// The extents that its reductions run over; empty if it has none.
  Shape columns;
  /// The axes of the root that are those columns, as in a norm. If there are none, the root has
  /// one element for each row, as in a pool.
  std::vector<int> column_axes;
  /// 2 or 4 if each result is made from so many neighbouring columns of the anchor.
  int columns_per_result = 1;
  /// Values of the root's size that it computes on the way and stores for later kernels, each with
  /// its coordinates in terms of the root's axes.
  std::map<NodeId, Coordinates> byproducts;
  /// Scatters into state that its epilogue makes, each with the update that an element of the root
  /// becomes, if any. An update reads the root only within one vector of kScatterLanes columns.
  std::map<NodeId, IndexMap> scatters;

  /// The ids of the column indices: axes of the root, or else ids above them.
  std::vector<int> column_ids() const;
  template <typename... P>
  bool is_anchored_by(const Graph& graph) const {
    return anchor != kNoNode && graph[anchor].is<P...>();
  }
};

/// The extents that a Reduce runs over.
Shape columns_of(const Graph& graph, const Node& reduce);

/// The coordinates of the input of `reduce`, for the result at `coordinates` and the given column.
Coordinates reduced_coordinates(const Graph& graph, const Node& reduce, Coordinates coordinates,
                                const Coordinates& column, const Shape& columns);

}  // namespace pumice
