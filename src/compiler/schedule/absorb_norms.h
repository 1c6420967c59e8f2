#pragma once

#include "compiler/schedule/fusion.h"

namespace pumice {

/// Finds the norms that only products read whose template can repeat them, each with the condition
/// under which it needs no kernel. The products become readers of all that the norm reads.
std::map<NodeId, Expr> absorb_norms(const Graph& graph, Fusion& fusion,
                                    const std::set<NodeId>& required,
                                    const std::set<int>& unfused_ops,
                                    const std::vector<int>& stages);

}  // namespace pumice
