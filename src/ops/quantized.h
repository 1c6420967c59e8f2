#pragma once

#include "ops/table.h"

namespace pumice::ops {

void define_quantized(Table& table);

}  // namespace pumice::ops
