#pragma once

#include <functional>
#include <string_view>

#include "compiler/passes/passes.h"

namespace pumice::passes {

/// Sees the graph after each pass, with the pass's name.
using PassObserver = std::function<void(std::string_view, const Graph&)>;

/// Runs the passes in order, and verifies what each gives. After them, GPU nodes are only those
/// that kernels exist for.
Graph optimize_for_gpu(Graph graph, const DeviceProfile& profile, Settings settings,
                       const PassObserver& observe);
/// For a model with no GPU.
Graph optimize_for_cpu(Graph graph, const Settings& settings, const PassObserver& observe);

/// The graph with the weights that either of those gives it, and no rewrite that is not needed for
/// that.
Graph with_rounded_weights(const Graph& lowered, const Settings& settings);

}  // namespace pumice::passes
