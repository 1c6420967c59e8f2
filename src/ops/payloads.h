// Parameters, buffers and constants that are views of one piece of memory, or are packed.
#pragma once

#include <optional>
#include <vector>

#include "ir/source.h"
#include "ir/value.h"

namespace pumice::ops {

/// Where one of `written` overlaps another of `payloads`, a write shows in several
/// places. Gives each stretch of memory in which that happens, as one vector.
std::vector<StoredArray> shared_stretches(const std::vector<StoredArray>& payloads,
                                          const std::vector<StoredArray>& written);

/// `payload` as a view of `memory`, which has the elements of `stretch`. Nothing, if it lies
/// elsewhere.
std::optional<Value> view_within(Value memory, const StoredArray& stretch,
                                 const StoredArray& payload);

Value value_of(Graph& graph, const CodedWeight& weight);

}  // namespace pumice::ops
