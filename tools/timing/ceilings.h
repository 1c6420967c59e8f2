#pragma once

#include "backends/vulkan/adapter.h"
#include "pumice/options.h"
#include "reports/fields.h"

namespace pumice::perf {

/// The best that Pumice's own kernels reach on a device, on problems that suit them.
struct Ceilings {
  double gb_per_s = 0;
  double gflop_per_s = 0;
  double matrix_gflop_per_s = 0;  // 0 with no matrix units
  double launch_us = 0;           // of a kernel with next to no work
  PUMICE_FIELDS(gb_per_s, gflop_per_s, matrix_gflop_per_s, launch_us)
};

/// Measured once for each device, driver and release, and kept in the cache folder.
/// `options` only receive a note.
Ceilings ceilings_of(const vulkan::Adapter& adapter, const Options& options, bool measure_again);

}  // namespace pumice::perf
