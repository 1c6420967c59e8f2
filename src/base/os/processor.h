#pragma once

#include <cstdint>

namespace pumice::os {

enum class VectorInstructions : uint8_t {
  Baseline,
  Avx2,    ///< With FMA, F16C and BMI.
  Avx512,  ///< All that too, and F, CD, BW, DQ and VL.
};

/// The widest that the processor has, and whose registers the system saves.
VectorInstructions vector_instructions();

}  // namespace pumice::os
