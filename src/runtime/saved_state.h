#pragma once

#include <span>
#include <string_view>

#include "compiler/executable.h"

namespace pumice {

/// Its states, as the model's file has them.
std::vector<StoredArray> stored_states(const Executable& executable);

/// The values of the states `initial`, from the row-major bytes that a pickle of `format_version`
/// holds. `first` is the method that was loaded.
std::vector<Array> read_saved_states(const SourceProgram& first,
                                     const std::vector<StoredArray>& initial,
                                     std::span<const std::string_view> saved, int format_version);

}  // namespace pumice
