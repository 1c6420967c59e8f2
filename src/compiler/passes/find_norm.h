#pragma once

#include <optional>

#include "ir/graph.h"

namespace pumice::passes {

/// A node, read at coordinates that are in terms of the rows and the depth of a product.
struct Reading {
  NodeId id;
  Coordinates at;
  bool operator==(const Reading&) const = default;
};

/// A layer norm or an RMS norm along the depth of a product's first operand.
struct FoundNorm {
  prim::Matmul::Norm how;
  Reading input;
  /// Constants along the depth. The normalised rows are multiplied by each gain, and then shifted.
  std::vector<Reading> gains;
  std::optional<Reading> shift;
  Origin origin;
};

/// However casts and views lie between its steps. All of those are on the GPU.
std::optional<FoundNorm> find_norm(const Graph& graph, NodeId rows);

}  // namespace pumice::passes
