// What `fp16` rounds. docs/accuracy.md gives the rules and their reasons.
#pragma once

#include "compiler/passes/passes.h"

namespace pumice::passes {

constexpr double kLargestHalf = 65504;

/// Whether a scale may be moved across the rounding of a product's operand. A more extreme one
/// could take ordinary values out of the range in which halves have all their digits.
constexpr bool is_moderate(double scale) {
  constexpr double kLeast = 1.0 / 64;
  constexpr double kMost = 256;
  return scale == 0 || (scale >= kLeast && scale <= kMost) || (scale <= -kLeast && scale >= -kMost);
}

/// The source ops of a lowered graph whose products work on integers, positions or angles, and so
/// keep float32.
std::set<int> find_exact_products(const Graph& lowered);

/// The large tables of tokens that are also the weights of a product that rounds them, as in a
/// language model. They are stored once.
std::set<NodeId> find_tied_tables(const Graph& graph, const Settings& settings);

/// Marks the products that round their operands, and the values that the GPU stores in half
/// precision for them.
Graph choose_half_storage(Graph graph, const DeviceProfile& profile, const Settings& settings);

/// The source ops of the products that any of `values` is rounded for.
std::set<int> products_that_round(const Graph& graph, const std::vector<NodeId>& values);

}  // namespace pumice::passes
