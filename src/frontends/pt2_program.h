#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "ir/source.h"

namespace pumice {

/// Gives the parameter, buffer or constant with a qualified name.
using PayloadLookup = std::function<StoredArray(const std::string&)>;

/// Reads the JSON that describes a program.
SourceProgram read_pt2_program(const nlohmann::json& document, const PayloadLookup& payload);

/// Reads a graph and those nested in it, and appends their ops to `ops`.
SourceGraph read_pt2_graph(const nlohmann::json& graph, std::vector<SourceOp>& ops, int depth = 0);

/// As the bound of a sum of sizes can be, where each has the largest int64 for its own.
bool is_beyond_int64(const nlohmann::json& value);
/// Fails on a float, which `get` would convert whatever its size.
int64_t read_integer(const nlohmann::json& value);
std::optional<DType> pt2_dtype(const nlohmann::json& code);
/// A tensor's metadata at the example's values. Fails if it is beyond a limit.
TracedTensor pt2_tensor(const std::string& name, const nlohmann::json& meta);
/// An integer at the example's value, if it had one.
std::optional<int64_t> pt2_example_value(const nlohmann::json& integer);

}  // namespace pumice
