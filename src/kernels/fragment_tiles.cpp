// Lists the tiles of the matrix_registers tier, and ranks them by a model of one core's time.
#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/product_tiles.h"

namespace pumice {
namespace {

constexpr int kUnitThreads = 32;
constexpr int kUnitDepth = 32;  // of one step
constexpr int kSchedulersPerCore = 4;
constexpr int kRegistersPerCore = 65536;

constexpr double real(auto value) { return static_cast<double>(value); }

int most_registers(int threads) { return std::min(255, kRegistersPerCore / threads); }

// How workgroups fall on the cores. As they finish at different times, the count lies between the
// average and the busiest core's.
struct Occupancy {
  Occupancy(const DeviceProfile& profile, int64_t all, int threads, double registers,
            int64_t shared) {
    constexpr double kEvenness = 0.25;
    constexpr double kSharedBytesPerCore = 128 << 10;
    constexpr double kThreadsPerCore = 2048;
    const double most = real(ceil_div(all, profile.cores));
    const double allotted = 8 * std::ceil(std::min(registers, real(most_registers(threads))) / 8);
    const double resident =
        std::max(1.0, std::floor(std::min({kRegistersPerCore / (allotted * threads),
                                           kSharedBytesPerCore / real(shared + 1024),
                                           kThreadsPerCore / threads})));
    groups = std::lerp(most, std::max(real(all) / profile.cores, 1.0), kEvenness);
    units = most == 1 ? real(round_up(threads / kUnitThreads, kSchedulersPerCore))
                      : groups * threads / kUnitThreads;
    waves = std::lerp(std::ceil(most / resident), std::max(groups / resident, 1.0), kEvenness);
    shared_fraction = std::min(resident, most) * real(shared) / kSharedBytesPerCore;
  }
  double groups, units, waves, shared_fraction;
};

// What one thread of a product holds and does.
struct Share {
  Share(const Product& p, const Tile& tile)
      : a_loads(tile.rows / tile.row_units / 8),
        b_loads(tile.columns / tile.column_units / 8),
        multiplies(a_loads * b_loads),
        items(tile.passes == 0 ? multiplies / 4
                               : tile.passes * static_cast<int>(ceil_div(
                                                   tile.rows / tile.passes * tile.columns / p.lanes,
                                                   tile.threads))),
        registers(28 + a_loads + 2 * multiplies + 4 * tile.prefetch * (a_loads + b_loads)),
        shared(tile.passes == 0 ? 0
                                : int64_t{tile.depth_units} * tile.rows / tile.passes *
                                      (tile.columns / 4 + 1) * kVectorBytes) {}
  int a_loads, b_loads, multiplies, items, registers;
  int64_t shared;
};

// What the compiler is likely to take, which decides how many workgroups share a core.
double likely_registers(const Share& share, const Tile& tile, double gathering) {
  const double overlap = (tile.copies - 1) * 7.6 * (share.a_loads + share.b_loads);
  const double addresses = 0.89 * share.a_loads * std::min(gathering, 2.0);
  return share.registers + overlap + addresses + (tile.passes == 0 ? 0.6 * share.items : 0);
}

// The costs are in microseconds, fitted so that the best of some thousands of tiles, timed inside
// whole models on an H200, rank first. A core's time is a soft maximum of how long it is busy, how
// long its operands take to arrive and how long its workgroups wait, plus the fetching of code.
double product_time(const Product& p, const DeviceProfile& profile, const Tile& tile,
                    double gathering) {
  const Share share(p, tile);
  const double a = share.a_loads;
  const double b = share.b_loads;
  const double epilogue = p.epilogue;
  const double registers = likely_registers(share, tile, gathering);
  const int64_t groups = p.batch * ceil_div(p.rows, tile.rows) * ceil_div(p.columns, tile.columns);
  const Occupancy core(profile, groups, tile.threads, registers, share.shared);
  const double rounds = real(ceil_div(p.depth, int64_t{tile.depth} * tile.prefetch));
  const double steps = rounds * tile.prefetch;

  const double step_busy =
      a * (0.0033 + 0.0017 * gathering) + 0.0019 * b + 0.00037 * share.multiplies;
  const double results_busy = 8.5e-06 * real(share.shared * tile.passes) +
                              (2.8e-05 + 8.4e-06 * epilogue) * tile.rows * tile.columns;
  const double busy = core.units * steps * step_busy + core.groups * results_busy;
  const double arriving = 9.3e-06 * real(ceil_div(groups, profile.cores)) *
                          (2.4 * tile.rows + tile.columns) * real(p.depth);
  const double step_wait = 0.00024 * share.multiplies + 0.013 * (a + b) + 0.04 * a * gathering;
  const double waiting = 0.54 + rounds * (tile.copies == 1 ? 0.56 : 0.26) + steps * step_wait +
                         0.0014 * tile.threads / kUnitThreads +
                         share.items * (0.014 + 0.039 * tile.depth_units + 0.012 * epilogue);
  const double spilling = 1 + 0.76 * std::max(registers / most_registers(tile.threads) - 0.9, 0.0);
  // Shared memory is taken from the cache, which loads in flight need.
  const bool is_lopsided =
      tile.threads > 64 && tile.threads % (kSchedulersPerCore * kUnitThreads) != 0;
  const double crowding = 1 + 0.17 * core.shared_fraction + (is_lopsided ? 0.069 : 0);
  const double loop_code =
      tile.prefetch * tile.copies * (share.multiplies + a * (1 + gathering) + b);
  return std::hypot(busy, arriving, core.waves * waiting) * spilling * crowding +
         0.011 * loop_code + 0.0082 * share.items * epilogue;
}

double attention_time(const Product& p, const DeviceProfile& profile, const Tile& tile,
                      int registers, int64_t shared) {
  const Occupancy core(profile, p.batch * ceil_div(p.rows, tile.rows), tile.threads, registers,
                       shared);
  const double steps = real(ceil_div(p.keys, tile.depth));
  const double width = real(round_up(p.depth, kUnitDepth) + round_up(p.columns, 64)) / 128;
  const double own_rows = real(tile.rows) / tile.row_units / 16;
  const double busy =
      core.units * steps * (0.05 * width + 0.07 * own_rows) + core.groups * real(shared) * 1.2e-5;
  const double waiting = 1 + steps * (0.4 + 0.3 * own_rows * width) + 0.02 * tile.depth_units;
  const bool loads_schedulers_evenly =
      core.groups < 2 || std::has_single_bit(static_cast<unsigned>(tile.depth_units));
  return std::hypot(busy, core.waves * waiting) * (loads_schedulers_evenly ? 1 : 1.15);
}

// Chooses how sums reach the epilogue. Fails if the tile cannot fit.
bool fit(const Product& p, const DeviceProfile& profile, Tile& tile) {
  constexpr int kMostItems = 16;
  constexpr int kLargestTile = 192 * 128;  // Larger ones never won.
  const Share first(p, tile);
  if (first.registers > std::min(244, most_registers(tile.threads)) ||
      tile.rows * tile.columns > kLargestTile)
    return false;
  if (tile.depth_units == 1 && first.b_loads % 4 == 0 && p.lanes == 8) {
    tile.passes = 0;
    return true;
  }
  const int64_t room = profile.limits.shared_memory_bytes -
                       (profile.tuning.emulate_matrix_registers ? 24 * tile.threads : 0);
  for (; tile.passes <= std::min(first.a_loads, 4); ++tile.passes) {
    const Share share(p, tile);
    if (first.a_loads % tile.passes == 0 && share.shared <= room) return share.items <= kMostItems;
  }
  return false;
}

// Each way to divide up to 16 units among rows, columns and depth.
std::vector<Tile> divisions(const DeviceProfile& profile,
                            std::initializer_list<int> column_counts) {
  std::vector<Tile> tiles;
  for (const int rows : {1, 2, 4, 8}) {
    for (const int columns : column_counts) {
      for (const int depth : {1, 2, 3, 4, 6, 7, 8, 12, 16}) {
        const int threads = rows * columns * depth * kUnitThreads;
        if (threads > std::min<int64_t>(512, profile.limits.workgroup_invocations)) continue;
        tiles.push_back({.threads = threads,
                         .depth = depth * kUnitDepth,
                         .row_units = rows,
                         .column_units = columns,
                         .depth_units = depth,
                         .in_fragments = true});
      }
    }
  }
  return tiles;
}

}  // namespace

std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile) {
  const double gathering = p.gathers;
  Ranking ranking(profile);
  const auto try_loops = [&](Tile tile) {
    const int64_t steps = std::max<int64_t>(ceil_div(p.depth, tile.depth), 1);
    for (const int prefetch : {1, 2, 3, 4, 5, 6}) {
      // For each number of rounds, only the least prefetch that gives it.
      if (ceil_div(steps, ceil_div(steps, prefetch)) != prefetch) continue;
      tile.prefetch = prefetch;
      tile.passes = 1;
      if (!fit(p, profile, tile)) return;
      for (tile.copies = 1; tile.copies <= (steps > prefetch ? 2 : 1); ++tile.copies) {
        ranking.add(tile, product_time(p, profile, tile, gathering),
                    prefetch * Share(p, tile).multiplies);
      }
    }
  };
  for (Tile tile : divisions(profile, {1, 2, 3, 4})) {
    if (tile.depth_units > 1 && tile.depth - kUnitDepth >= p.depth) continue;
    for (int rows = 16; rows <= 64; rows += 16) {
      for (int columns = 16; columns <= 64; columns += 16) {
        tile.rows = rows * tile.row_units;
        tile.columns = columns * tile.column_units;
        if (tile.rows < 2 * std::max<int64_t>(p.rows, 9) &&
            tile.columns < 2 * std::max<int64_t>(p.columns, 17))
          try_loops(tile);
      }
    }
  }
  return std::move(ranking).best_first();
}

std::vector<Tile> fragment_attention_tiles(const Product& p, const DeviceProfile& profile) {
  const auto query = static_cast<int>(round_up(p.depth, kUnitDepth));
  const auto value = static_cast<int>(round_up(p.columns, 64));
  Ranking ranking(profile);
  for (Tile tile : divisions(profile, {1})) {
    if (tile.depth_units > 1 && tile.depth - kUnitDepth >= p.keys) continue;
    for (const int fragments : {1, 2}) {
      tile.rows = 16 * fragments * tile.row_units;
      // Queries, results and scores; then keys and values, which are never all held at once.
      const int registers = 20 + fragments * (query / 4 + value / 2 + 16) + (query + value) * 3 / 8;
      const int64_t shared = int64_t{tile.depth_units} * tile.rows * (value / 4 + 1) * kVectorBytes;
      const int64_t spare = profile.tuning.emulate_matrix_registers ? 24 * tile.threads : 0;
      if (registers <= most_registers(tile.threads) &&
          shared + spare <= profile.limits.shared_memory_bytes &&
          tile.rows < 2 * std::max<int64_t>(p.rows, 9)) {
        ranking.add(tile, attention_time(p, profile, tile, registers, shared), fragments);
      }
    }
  }
  return ranking.empty() ? std::vector<Tile>() : std::move(ranking).best_first();
}

}  // namespace pumice
