// Rewrites of the primitive graph. None changes a result, and none moves work across units.
#pragma once

#include "device/profile.h"
#include "ir/graph.h"

namespace pumice::passes {

/// Runs the passes below in order. After it, GPU nodes are only those that kernels exist for.
Graph optimize(Graph graph, const DeviceProfile& profile, bool half_precision);

/// Equal nodes become one.
Graph share_duplicates(const Graph& graph);
/// Moves reshapes and permutes after the elementwise work that follows them, so that this work
/// sits directly on its producer and can be its epilogue.
Graph sink_views(const Graph& graph);
/// Folds a scale and shift for each channel into the weights and bias before it.
Graph fold_batch_norms(const Graph& graph);
/// Matrix products of one input with several weights become one.
Graph merge_siblings(const Graph& graph);
/// Convolutions become matrix products of a view of patches, or, if depthwise, direct sums.
Graph expand_convolutions(const Graph& graph);
/// Cuts tables and weights that exceed the binding range into parts, by rows.
Graph split_large_weights(const Graph& graph, const DeviceProfile& profile, bool half_precision);
/// Products that suit no template (integers, vectors, very wide heads) become sums.
Graph expand_products(const Graph& graph, const DeviceProfile& profile);
/// Lays constant operands out the way that kernels read them.
Graph pack_weights(const Graph& graph);
/// Decides where each state lives, and gives those on the GPU a node that writes them.
void place_state(Graph& graph);
/// Marks the float32 values that the GPU stores in half precision.
void choose_half_storage(Graph& graph);

}  // namespace pumice::passes
