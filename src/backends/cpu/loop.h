#pragma once

#include <functional>

#include "ir/graph.h"

namespace pumice::cpu {

/// All the results of a loop. `step` runs its body once.
std::vector<Array> run_loop(
    const prim::Loop& loop, const std::vector<Array>& inputs, const Sizes& sizes,
    const std::function<std::vector<Array>(const std::vector<Array>&)>& step);

}  // namespace pumice::cpu
