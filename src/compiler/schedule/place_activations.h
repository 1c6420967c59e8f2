#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Gives each activation of `plan`, which has their sizes, its allocation and offset: the largest
/// first, each at the lowest place that is free for its whole life. With `keep_all`, none share.
void place_activations(const Schedule& schedule, const Limits& limits, const Sizes& sizes,
                       bool keep_all, CommandList& plan);

}  // namespace pumice
