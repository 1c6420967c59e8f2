// Recognises the decoding of low-bit weights, for which there are cheaper instructions than its
// primitives would give.
#pragma once

#include "kernels/kernel.h"

namespace pumice::glsl {

/// float(word >> shift & mask), for a mask of up to 8 bits.
struct BitField {
  ScalarId word;
  Expr shift;
  int64_t mask;
};
std::optional<BitField> as_bit_field(const Kernel& kernel, const Scalar& scalar);

/// code * step + base, where the lanes' codes fill their words in order and share a step and base.
struct Codes {
  ScalarId word;
  int bits;
  ScalarId step;
  ScalarId base;
};
std::optional<Codes> as_codes(const Kernel& kernel, const Scalar& scalar);

}  // namespace pumice::glsl
