// What one core of each kind of GPU holds, and how fast it works.
#pragma once

#include <string_view>

#include "device/profile.h"

namespace pumice {

struct Architecture {
  std::string_view name;
  Core core;
  /// The size to ask for, where a device offers several.
  int subgroup_size;

  /// For one core of a typical card. All but the first are for each cycle.
  struct Rates {
    double gigahertz;
    double multiplies;         // of float32, each with its addition
    double matrix_multiplies;  // of halves, with float32 sums
    double shared_bytes;
    double cached_bytes;
  } rates;
};

/// One that is unknown gets a small core.
const Architecture& find_architecture(std::string_view name);

/// The costs that were fitted on an H200, each scaled by the rate that it depends on.
Costs costs_of(const Architecture& architecture);

}  // namespace pumice
