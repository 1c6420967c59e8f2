#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/expr.h"

namespace pumice {

/// Gives the value of a symbol (`s10`) or of an input's size (`L['x'].size()[0]`), or fails.
using NameLookup = std::function<Expr(const std::string&)>;

/// Python computes `0.7 * n` in float64, where 0.7 * 90 is just below 63. A fraction cannot follow
/// that, but it can err to one side, wherever float64 might.
enum class Rounding : uint8_t { None, Down, Up };

/// Reads a size or a condition as a .pt2 file writes them: in SymPy's constructor syntax for
/// sizes, and in Python's for guards and ranges.
Expr parse_size_expression(std::string_view text, const NameLookup& lookup,
                           Rounding rounding = Rounding::None);

}  // namespace pumice
