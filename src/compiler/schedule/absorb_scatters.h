#pragma once

#include "compiler/schedule/fusion.h"

namespace pumice {

/// Has the epilogue of a product write what is made from it into a state, as a decoder's cache
/// takes its keys and values.
void absorb_scatters(Fusion& fusion, const Graph& graph, const Partition& partition,
                     const std::set<int>& unfused_ops);

}  // namespace pumice
