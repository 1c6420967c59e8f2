#pragma once

#include <functional>
#include <optional>

#include "ir/value.h"

namespace pumice::passes {

/// A node of the old graph, and its inputs in the new one. New nodes take its origin.
struct Site {
  NodeId id;
  const Node& node;
  const Values& inputs;
  Graph& graph;

  /// Whether the node is work for the GPU.
  bool on_gpu() const { return node.computes() && node.origin.unit == Unit::Gpu; }
  /// The node as it was.
  Value unchanged() const;
};

/// Builds a new graph from what `rule` gives for each node that is still needed.
Graph rewrite(const Graph& old, const std::function<Value(const Site&)>& rule);

/// A constant of `old` in `graph`, even one that a rewrite has not reached yet. `copies` has those
/// that are there already.
Value copy_constant(const Graph& old, NodeId id, Graph& graph, std::map<NodeId, NodeId>& copies);

/// The values of `x` along `axis`, if it is a constant that varies along no other.
std::optional<Value> constant_along(Value x, int axis);

/// `x`, with each axis along which it is only broadcast cut to size 1.
Value without_repeats(Value x);

/// The constant `weights`, stored row-major in their own shape.
Value packed(Value weights);

}  // namespace pumice::passes
