#include "kernels/group.h"

namespace pumice {

Shape columns_of(const Graph& graph, const Node& reduce) {
  Shape columns;
  for (const int axis : reduce.as<prim::Reduce>()->axes) {
    columns.push_back(graph[reduce.inputs[0]].type.shape[axis]);
  }
  return columns;
}

std::vector<int> Group::column_ids() const {
  if (!column_axes.empty()) return column_axes;
  std::vector<int> ids;
  for (int i = 0; i < std::ssize(columns); ++i) ids.push_back(kMaxRank + i);
  return ids;
}

Coordinates reduced_coordinates(const Graph& graph, const Node& reduce, Coordinates coordinates,
                                const Coordinates& column, const Shape& columns) {
  const Shape own = columns_of(graph, reduce);
  const Coordinates position = own == columns ? column : unflatten(flatten(column, columns), own);
  const std::vector<int>& axes = reduce.as<prim::Reduce>()->axes;
  for (size_t i = 0; i < axes.size(); ++i) coordinates[axes[i]] = position[i];
  return coordinates;
}

}  // namespace pumice
