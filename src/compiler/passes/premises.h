// The only ways in which a pass may look at the values of a weight. Each leaves a premise in the
// graph, so that other weights can be tried against it with no new compile.
#pragma once

#include "ir/graph.h"

namespace pumice::passes {

/// The value of a constant that has one element.
double number_of(const Graph& graph, NodeId id, std::vector<Premise>& premises);
/// Whether all of a constant's values are moderate.
bool are_moderate(const Graph& graph, NodeId id, std::vector<Premise>& premises);

bool holds(const Premise& premise);

}  // namespace pumice::passes
