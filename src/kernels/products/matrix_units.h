#pragma once

#include "device/profile.h"
#include "ir/dtype.h"

namespace pumice {

inline bool has_matrix_units_for(DType operands, const Features& features) {
  return features.cooperative_matrix &&
         (operands == DType::Float16 ||
          (operands == DType::BFloat16 && features.bfloat16_matrices));
}

}  // namespace pumice
