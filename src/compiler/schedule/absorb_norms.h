#pragma once

#include "compiler/schedule/fusion.h"

namespace pumice {

/// Fills `absorbed_norms` with those that only products read whose template can repeat them. The
/// products become readers of all that the norm reads.
void absorb_norms(Fusion& fusion, const Graph& graph, const std::set<NodeId>& required,
                  const std::set<int>& unfused_ops, const std::vector<int>& stages);

}  // namespace pumice
