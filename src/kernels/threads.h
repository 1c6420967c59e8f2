#pragma once

#include <algorithm>
#include <bit>

#include "device/profile.h"

namespace pumice {

inline int power_of_two_above(int64_t n) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(n, 1, 1 << 20))));
}

/// `wanted`, or the largest power of two that a workgroup may have.
inline int most_threads(const DeviceProfile& profile, int wanted) {
  return std::min(wanted,
                  static_cast<int>(std::bit_floor(uint64_t(profile.limits.workgroup_invocations))));
}

}  // namespace pumice
