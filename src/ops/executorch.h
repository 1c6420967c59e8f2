#pragma once

#include "ir/source.h"

namespace pumice::ops {

class Table;
void define_executorch(Table& table);
void define_executorch_numbers(Table& table);
void define_executorch_quantized(Table& table);
void define_executorch_vulkan_quantized(Table& table);
void define_executorch_xnnpack(Table& table);

/// A .pte says which inputs are dynamic and their largest shapes, but not which axes vary or which
/// vary together. This works that out from what the ops need. Other programs come back unchanged.
SourceProgram settle_sizes(SourceProgram program);

}  // namespace pumice::ops
