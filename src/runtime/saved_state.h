#pragma once

#include <span>
#include <string_view>

#include "runtime/blueprint.h"

namespace pumice {

/// As the model's file has them.
std::vector<Array> initial_states(const Blueprint& blueprint);

/// A model's states, from the row-major bytes that a pickle of `format_version` holds.
std::vector<Array> read_saved_states(const Blueprint& blueprint,
                                     std::span<const std::string_view> saved, int format_version);

}  // namespace pumice
