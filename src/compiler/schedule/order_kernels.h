#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Moves each kernel to the first level of its stage after all that it depends on, which leaves the
/// fewest barriers.
void order_kernels(Schedule& schedule);

}  // namespace pumice
