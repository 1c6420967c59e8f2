// How the updates of a scatter are made from the columns of a matrix.
#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace pumice {

struct ColumnReads {
  /// The update that an element of the matrix becomes, if any. Each update has one such element.
  IndexMap update;
  /// Each column that becomes an update, with each column of the same row that this reads.
  std::vector<std::pair<int64_t, int64_t>> pairs;
  int64_t columns;

  /// Whether each run of `length` columns becomes updates wholly or not at all, and reads only
  /// itself.
  bool stay_within(int length) const;
};

/// Nothing, unless only maps, views and joins lie between the two, and the indices are the same for
/// neighbouring columns. The search ends at nodes that are `is_stored`.
std::optional<ColumnReads> find_column_reads(const Graph& graph, NodeId scatter, NodeId matrix,
                                             const std::function<bool(NodeId)>& is_stored);

}  // namespace pumice
