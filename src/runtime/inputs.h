#pragma once

#include <span>

#include "ir/source.h"

namespace pumice {

/// Checks inputs against what was exported, and gives the dynamic sizes that they imply.
Sizes check_inputs(const SourceProgram& program, const Graph& graph, std::span<const Array> inputs);

/// Seeded random inputs at the example's sizes. Integers are valid wherever they index a tensor.
std::vector<Array> random_inputs(const SourceProgram& program, const Graph& lowered);

/// For messages: "input_ids: int64[1, s0]".
std::string describe(const UserInput& input);

}  // namespace pumice
