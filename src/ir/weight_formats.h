#pragma once

#include "ir/primitives.h"

namespace pumice {

/// What the `weights` option stores, as docs/llm.md describes it. For each row, the codes are int32
/// [words], filled from the lowest bits up and padded to whole groups. The scales are bfloat16
/// [groups, 2]: a step and a base.
WeightFormat min_max_format(int code_bits, int group_size);

}  // namespace pumice
