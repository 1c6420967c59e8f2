// What the tiles of the matrix_registers tier have in common.
#pragma once

#include <cmath>

#include "kernels/products/product.h"

namespace pumice::templates {

constexpr int kUnitThreads = 32;
constexpr int kUnitDepth = 32;  // of one step
constexpr int kSchedulersPerCore = 4;
constexpr int kMostFragmentThreads = 512;

/// The shared memory through which emulated units exchange their fragments.
inline int64_t emulation_bytes(const DeviceProfile& profile, int threads) {
  return profile.tuning.emulate_matrix_registers ? 24 * threads : 0;
}

/// How workgroups fall on the cores. As they finish at different times, the count lies between the
/// average and the busiest core's.
struct Occupancy {
  Occupancy(const DeviceProfile& profile, int64_t all, int threads, double registers,
            int64_t shared) {
    constexpr double kEvenness = 0.25;
    const double most = real(ceil_div(all, profile.cores));
    const double allotted =
        8 * std::ceil(std::min(registers, real(most_registers(profile.core, threads))) / 8);
    const double resident = resident_groups(profile.core, threads, allotted, shared);
    groups = std::lerp(most, std::max(real(all) / profile.cores, 1.0), kEvenness);
    units = most == 1 ? real(round_up(threads / kUnitThreads, kSchedulersPerCore))
                      : groups * threads / kUnitThreads;
    waves = std::lerp(std::ceil(most / resident), std::max(groups / resident, 1.0), kEvenness);
    together = std::min(resident, most);
    shared_fraction = together * real(shared) / profile.core.shared_memory_bytes;
  }
  double groups, units, waves, together, shared_fraction;
};

/// Each way to divide up to 16 units among rows, columns and depth.
std::vector<Tile> divisions(const DeviceProfile& profile, std::initializer_list<int> column_counts);

}  // namespace pumice::templates
