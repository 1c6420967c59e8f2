// The functions through which a template that is written in GLSL reads its operands and stores its
// results. Each takes the batch, the row and the column.
#pragma once

#include "kernels/glsl/emitter.h"
#include "kernels/tile.h"

namespace pumice::glsl {

template <typename T>
std::string define(std::string_view name, const T& value) {
  return fmt::format("#define {} {}\n", name, value);
}

/// `name(X)`, which gives `X(0) X(1)` and so on.
std::string define_repeats(std::string_view name, int count);
/// A `define` for a size of the kernel.
std::string define_extent(const Kernel& kernel, Memory& memory, std::string_view name,
                          const Expr& value);

/// `extra` is further parameters, each after a comma.
std::string function(std::string_view result, std::string_view name, std::string_view extra,
                     const Emitter& body);
/// The struct `type`, and the function `name` that does the loads which `body` left for it.
std::string early_loads(std::string_view type, std::string_view name, const Emitter& body);

/// Gives a scalar as it is, for a kernel with one lane or a scalar that is the same in all.
std::string element_function(const Kernel& kernel, Memory& memory, std::string_view name,
                             ScalarId scalar);
/// Gives the lanes of a scalar. The row's statistics, if it needs any, are in globals.
std::string lanes_function(const Kernel& kernel, Memory& memory, std::string_view name,
                           ScalarId scalar, std::string_view early = {});
/// `load_0` for the first operand, and so on: an element, or 16 bytes of lanes.
std::string operand_function(const Kernel& kernel, Memory& memory, size_t position);
/// The same, for each of the first `count`.
std::string operand_functions(const Kernel& kernel, Memory& memory, size_t count);
/// One of them in two halves, for a template that loads a step ahead: `fetch_0` gives a `Fetched0`,
/// which `ready_0` turns into the 16 bytes.
std::string staged_operand_functions(const Kernel& kernel, Memory& memory, size_t position);

/// All that comes before a template's text: the extents, `operands`, the epilogue and the tile.
std::string filled_holes(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                         Memory& memory, const std::string& operands);

}  // namespace pumice::glsl
