#pragma once

#include <deque>
#include <functional>
#include <span>
#include <unordered_map>

#include "backends/cpu/journal.h"
#include "ir/graph.h"

namespace pumice::cpu {

using Values = std::unordered_map<NodeId, Array>;

/// A failure while computing a node, such as an index out of range.
class NodeError : public Error {
 public:
  NodeError(const std::string& message, NodeId node) : Error(message), node(node) {}
  NodeId node;
};

/// Runs the body of a loop once.
using BodyRunner =
    std::function<std::vector<Array>(const Graph& body, const std::vector<Array>& inputs)>;

/// Is handed the computing of each node, so that it can time it.
using NodeRunner = std::function<void(NodeId, const std::function<void()>& compute)>;

/// Adds `targets` to `known`, computing them from what is there already. Values in between are
/// freed as soon as they have been read. With no `run_body`, loops run on the CPU. With a
/// `journal`, the states that it may overwrite must be dense, and have memory of their own.
void evaluate(const Graph& graph, std::span<const NodeId> targets, const Sizes& sizes,
              Values& known, const BodyRunner& run_body = {}, const NodeRunner& run_node = {},
              Journal* journal = nullptr);

/// The sizes of the inputs, then each that is measured, or 0 if it is not known yet.
Sizes with_known_measures(const Graph& graph, Sizes sizes, const Values& known);

/// What one constant of a graph leaves for the next ones, latest first.
struct LoadCache {
  /// Weights that were read for a few scattered elements. While they are held, the next slice of
  /// one is not read from the file again.
  std::deque<Array> sliced;
  /// Encodings, of which each plane is a constant of its own.
  std::deque<std::pair<NodeId, Array>> encoded;
};

/// The value of a node that is known at load.
Array evaluate_constant(const Graph& graph, NodeId id, LoadCache* cache = nullptr);

}  // namespace pumice::cpu
