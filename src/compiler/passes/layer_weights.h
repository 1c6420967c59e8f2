// What the `weights` option does to each weight, as docs/quantisation.md describes it.
#pragma once

#include "compiler/passes/passes.h"
#include "ir/value.h"

namespace pumice::passes {

/// A matrix, or a stack of them, that is stored in few bits.
struct LayerWeight {
  /// The constant that the readers see through views and casts.
  NodeId source;
  /// Whether their depth is its last axis but one.
  bool is_transposed;
  /// The products and lookups.
  std::vector<NodeId> readers;
  /// It is a tensor of the file that nothing else reads, so a packed file need not keep it.
  bool is_payload = false;

  /// A Decode, with the depth last.
  Value rounded;
  std::optional<Value> column_scales;
};

/// Those of the ops that `settings` names, in order of use.
std::vector<LayerWeight> find_layer_weights(const Graph& graph, const Settings& settings);

/// The same, with their encodings added to `graph`. What one gets depends on the other payloads, if
/// it is one, and otherwise on the rest. So packing the payloads changes nothing.
std::vector<LayerWeight> round_layer_weights(Graph& graph, const Settings& settings);

}  // namespace pumice::passes
