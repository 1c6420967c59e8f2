// What `fp16` rounds. docs/accuracy.md gives the rules and their reasons.
#pragma once

#include "passes/passes.h"

namespace pumice::passes {

/// The source ops of a lowered graph whose products work on integers, positions or angles, and so
/// keep float32.
std::set<int> find_exact_products(const Graph& lowered);

/// The tables that are also the weights of a product that rounds them. They are stored once.
std::set<NodeId> find_tied_tables(const Graph& graph, const Settings& settings);

/// Marks the products that round their operands, and the values that the GPU stores in half
/// precision for them. `convolutions` are source ops, some of which have become plain sums.
void choose_half_storage(Graph& graph, const DeviceProfile& profile, const Settings& settings,
                         const std::set<int>& convolutions);

/// The source ops of the products that any of `values` is rounded for.
std::set<int> products_that_round(const Graph& graph, const std::vector<NodeId>& values);

}  // namespace pumice::passes
