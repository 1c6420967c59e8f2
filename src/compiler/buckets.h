// Dynamic sizes fall into a few buckets, each of which has its own tiles.
#pragma once

#include "compiler/executable.h"

namespace pumice {

/// The sizes that stand for `sizes` when tiles are chosen.
Sizes bucket_of(const Executable& executable, const Sizes& sizes);

/// Sizes that the model allows, one for each bucket and choice of kernels within that.
std::vector<Sizes> sizes_to_compile(const Executable& executable);

}  // namespace pumice
