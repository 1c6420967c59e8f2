// Whether weights are still good halves once they hold the gains of a norm. Planning reads no
// matrix, so that shows only at load.
#pragma once

#include <set>

#include "ir/graph.h"

namespace pumice::passes {

/// The constants that products with a norm have as their weights.
std::set<NodeId> find_folded_weights(const Graph& graph);

/// Whether they are all finite as float16, and on the whole above its subnormals.
bool suit_halves(const Array& weights);

}  // namespace pumice::passes
