#pragma once

#include "compiler/schedule/schedule.h"

namespace pumice {

/// Bytes within one allocation of an arena.
struct Range {
  Arena arena;
  int allocation;
  int64_t offset;
  int64_t bytes;

  bool overlaps(const Range& other) const {
    return arena == other.arena && allocation == other.allocation &&
           offset < other.offset + other.bytes && other.offset < offset + bytes;
  }
};

struct Dispatch {
  int kernel;
  std::vector<Range> bindings;
  std::vector<int32_t> push_constants;
  /// Whether it touches memory that dispatches since the last barrier conflict with.
  bool needs_barrier;
  /// Whether its shader must compute with sizes in 64 bits.
  bool is_wide;
};

/// Where everything lies, and where the barriers go, for the sizes of one call.
struct MemoryPlan {
  std::vector<Range> buffers;
  std::vector<std::vector<Dispatch>> stages;
  int64_t activation_bytes = 0;
  /// The most that is alive at once, which no arrangement can beat.
  int64_t live_bytes = 0;
};

/// Activations share memory unless they are alive in the same level, so that reuse adds no
/// barrier. With `keep_all` none do, and every value can be read afterwards.
/// Throws KernelsRejected if a binding is beyond the device's range.
MemoryPlan plan_memory(const Schedule& schedule, const DeviceProfile& profile, const Sizes& sizes,
                       bool keep_all = false);

}  // namespace pumice
