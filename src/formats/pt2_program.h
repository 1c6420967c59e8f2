#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "ir/source.h"

namespace pumice {

/// Gives the parameter, buffer or constant with a qualified name.
using PayloadLookup = std::function<Array(const std::string&)>;

/// Reads the JSON that describes a program.
SourceProgram read_pt2_program(const nlohmann::json& document, const PayloadLookup& payload);

/// Reads a graph and those nested in it, and appends their ops to `ops`.
SourceGraph read_pt2_graph(const nlohmann::json& graph, std::vector<SourceOp>& ops, int depth = 0);

std::optional<DType> pt2_dtype(const nlohmann::json& code);
/// A list of sizes at the example's values; -1 where there is none.
Extents pt2_example_sizes(const nlohmann::json& sizes);

}  // namespace pumice
