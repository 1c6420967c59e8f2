// Shaders compute sizes and positions in 32 bits. Sums and products may wrap on the way to a
// position, but not on the way to a value, a quotient or a comparison.
#pragma once

#include "kernels/kernel.h"

namespace pumice {

/// For `Kernel::exact_integers`.
std::vector<Expr> find_exact_integers(const Kernel& kernel);

/// Whether the kernel needs a shader that computes those in 64 bits, at these sizes.
/// Throws DoesNotFit if even that is too few.
bool needs_wide_integers(const Kernel& kernel, const Sizes& sizes);

}  // namespace pumice
