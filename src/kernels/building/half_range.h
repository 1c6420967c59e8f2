// Finds where a kernel rounds a float32 that may be too large for half precision.
#pragma once

#include "kernels/kernel.h"

namespace pumice {

/// Whether the scalar only chooses among values that are in half precision already.
bool is_in_half_range(const Kernel& kernel, ScalarId id, const std::vector<Buffer>& buffers);

/// Marks the stores that must report such a value.
void watch_stores(Kernel& kernel, const Graph& graph, const std::vector<Buffer>& buffers);

}  // namespace pumice
