#pragma once

#include "ops/table.h"

namespace pumice::ops {

void define_quantized(Table& table);
void define_torchao(Table& table);
void define_fake_quantization(Table& table);

/// For a quantised operator that is not in the table, what to do instead. Otherwise it is empty.
std::string_view remedy_for_quantized(std::string_view target);

}  // namespace pumice::ops
