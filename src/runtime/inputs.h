#pragma once

#include <span>

#include "ir/source.h"

namespace pumice {

/// Checks inputs against what was exported, and gives the dynamic sizes that they imply.
Sizes check_inputs(const SourceProgram& program, const Graph& graph, std::span<const Array> inputs);

/// Whether one of `sizes` is 0, which the program allows but was not lowered for.
bool has_empty_size(const SourceProgram& program, const Sizes& sizes);
/// `program`, with 0 in the range of each size that may be empty.
SourceProgram allowing_empty_sizes(SourceProgram program);

/// The last input of a graph that draws random numbers, for the call after `earlier` such calls.
Array key_of_call(uint64_t seed, uint64_t earlier);

/// Seeded random inputs at the example's sizes. Integers are valid wherever they index a tensor.
std::vector<Array> random_inputs(const SourceProgram& program, const Graph& lowered);

/// For messages: "input_ids: int64[1, s0]".
std::string describe(const UserInput& input);

}  // namespace pumice
