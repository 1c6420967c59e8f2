#pragma once

#include "ir/source.h"

namespace pumice {

/// A value of `given` that `dtype` cannot hold: beyond its range, or so far below the narrow one of
/// float16 that nothing is left of any element.
std::optional<Number> value_that_is_lost(const Array& given, DType dtype);

/// Refuses an input that would mean something else in the model's dtype. Floats may be rounded,
/// and integers may change their width.
void check_conversion(const SourceProgram& program, const UserInput& expected, const Array& given);

}  // namespace pumice
