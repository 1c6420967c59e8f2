#pragma once

#include "ir/source.h"

namespace pumice {

/// Refuses an input that would mean something else in the model's dtype. Floats may be rounded,
/// and integers may change their width.
void check_conversion(const SourceProgram& program, const UserInput& expected, const Array& given);

}  // namespace pumice
