// With few rows, a product's time goes to reading its weights, and a norm before it is cheaper to
// repeat in each workgroup than to give a kernel.
#pragma once

#include "compiler/schedule/fusion.h"

namespace pumice {

/// Whether `id` is made from weights alone, as it is read: low-bit weights are.
bool is_decoded_weight(const Graph& graph, NodeId id);

/// The condition on sizes under which the group is run as a matrix-vector product.
Expr has_few_rows(const Graph& graph, const Group& group);

/// Finds the norms that only such products read, each with the condition under which it needs no
/// kernel. The products become readers of all that the norm reads.
std::map<NodeId, Expr> absorb_norms(const Graph& graph, Fusion& fusion,
                                    const std::set<NodeId>& required,
                                    const std::set<int>& unfused_ops,
                                    const std::vector<int>& stages);

}  // namespace pumice
