// Lists the matrix-product tiles that fit a device, and ranks them by a model of one core's time.
#include <cmath>

#include "kernels/matmul/tiles.h"

namespace pumice::templates {
namespace {

constexpr int kMostAccumulators = 64;

struct StagedCosts {
  CostGroup named;
  double load = named("load");
  double gather = named("gather");
  double shared_read = named("shared_read");
  double multiply = named("multiply");
  double accumulator = named("accumulator");
  double barrier = named("barrier");
  double round = named("round");
  double load_latency = named("load_latency");
  double gather_latency = named("gather_latency");
  double multiply_latency = named("multiply_latency");
  double epilogue_latency = named("epilogue_latency");
  double code = named("code");
};

// What one thread does in one step.
struct Step {
  Step(const Product& p, const Tile& tile)
      : a_loads(ceil_div(int64_t{tile.rows} * tile.depth / p.operand_lanes, tile.threads)),
        loads(a_loads +
              ceil_div(int64_t{tile.columns} * tile.depth / p.operand_lanes, tile.threads)),
        row_fragments(tile.rows / (tile.row_units * p.fragment.m)),
        column_fragments(tile.columns / (tile.column_units * p.fragment.n)),
        depth_fragments(tile.depth / (tile.depth_units * p.fragment.k)),
        accumulators(tile.rows * tile.columns * tile.depth_units / tile.threads) {}

  double multiplies() const { return row_fragments * column_fragments * depth_fragments; }

  int64_t a_loads, loads;
  int row_fragments, column_fragments, depth_fragments, accumulators;
};

int64_t operand_bytes(const Product& p, const Tile& tile) {
  return int64_t{tile.rows + tile.columns} * (tile.depth / p.operand_lanes + 1) * kVectorBytes;
}

int64_t staging_bytes(const Tile& tile) {
  return int64_t{tile.depth_units} * (tile.rows / tile.passes) * (tile.columns / 4 + 2) *
         kVectorBytes;
}

int64_t registers_of(const Tile& tile, const Step& step) {
  return 32 + step.accumulators + 4 * (step.loads * tile.prefetch + step.row_fragments);
}

// Completes a tile whose extents and units are set, unless it cannot fit.
bool fit_staged(const Product& p, const Limits& limits, Tile& tile) {
  constexpr int kMostRegisters = 208;
  constexpr int kRegistersPerCore = 65536;
  const Step step(p, tile);
  const int64_t shared = limits.shared_memory_bytes - p.extra_bytes(tile);
  // Twice the accumulators pay only in the largest tile, with nothing else in registers.
  const bool is_largest = p.uses_matrix_units && tile.rows * tile.columns == 128 * 128 &&
                          tile.prefetch == 1 && tile.row_units == 2 && tile.column_units == 2 &&
                          tile.depth_units == 1 && p.unit_threads >= 32;
  const bool has_registers =
      step.accumulators <= kMostAccumulators &&
      registers_of(tile, step) <= std::min(kMostRegisters, kRegistersPerCore / tile.threads);
  const bool divides = step.row_fragments * tile.row_units * p.fragment.m == tile.rows &&
                       step.column_fragments * tile.column_units * p.fragment.n == tile.columns;
  if (!divides || !p.suits_sequel(tile) || step.multiplies() == 0 ||
      tile.depth / p.operand_lanes > tile.threads || operand_bytes(p, tile) > shared ||
      !(is_largest || has_registers)) {
    return false;
  }
  tile.copies = p.depth > tile.depth && 2 * operand_bytes(p, tile) <= shared ? 2 : 1;
  while (tile.passes < step.row_fragments &&
         (staging_bytes(tile) > shared || step.row_fragments % tile.passes != 0)) {
    ++tile.passes;
  }
  return staging_bytes(tile) <= shared;
}

// A core's time is a soft maximum of how long it is busy and how long one workgroup takes alone.
double staged_time(const Product& p, const DeviceProfile& profile, const StagedCosts& cost,
                   const Tile& tile) {
  const Step step(p, tile);
  const int64_t groups = p.batch * ceil_div(p.rows, tile.rows) * ceil_div(p.columns, tile.columns);
  const double per_core = real(ceil_div(groups, profile.cores));
  const double steps = real(ceil_div(p.depth, tile.depth));
  const double resident = resident_groups(
      profile.core, tile.threads,
      real(std::min<int64_t>(registers_of(tile, step), profile.core.thread_registers)),
      std::max(tile.copies * operand_bytes(p, tile), staging_bytes(tile)));
  const double loads = real(step.loads);
  const double gathers = real(step.a_loads) * p.gathers.value();
  const double reads =
      (step.row_fragments + step.column_fragments * (p.uses_matrix_units ? 1 : 4)) *
      step.depth_fragments;

  const double busy = per_core * tile.threads / 32 *
                      (steps * (cost.load * loads + cost.gather * gathers +
                                cost.shared_read * reads + cost.multiply * step.multiplies()) +
                       cost.accumulator * step.accumulators);
  const double alone =
      steps * (cost.barrier * (3 - tile.copies) + cost.load_latency * loads +
               cost.gather_latency * gathers + cost.multiply_latency * step.multiplies()) +
      cost.round * std::ceil(steps / tile.prefetch) +
      cost.epilogue_latency * step.accumulators / tile.depth_units;
  // The model overrates the cost of the largest tile, which won wherever it filled the cores.
  const double discount = step.accumulators > kMostAccumulators && groups > profile.cores ? 0.7 : 1;
  return discount * std::hypot(busy, std::ceil(per_core / resident) * alone) +
         cost.code * tile.prefetch * (loads + gathers + step.multiplies() / 2);
}

// Powers of two from `least`, up to the first that covers `extent`.
std::vector<int> sizes_for(int64_t extent, int least, int most) {
  std::vector<int> values{least};
  while (values.back() < most && values.back() < extent) values.push_back(values.back() * 2);
  return values;
}

// On matrix units, sides between the powers of two fill the cores more evenly.
std::vector<int> sides_for(const Product& p, int64_t extent, int fragment) {
  std::vector<int> sides = sizes_for(std::max<int64_t>(extent, 32), std::max(16, fragment),
                                     p.kept_bytes != 0 ? 256 : 128);
  for (const int side : {48, 96}) {
    if (p.uses_matrix_units && side < extent) sides.push_back(side);
  }
  return sides;
}

// With no shared memory, the most reuse of each load that the registers allow.
std::vector<Tile> register_tiles(const Product& p, const DeviceProfile& profile) {
  Ranking ranking(profile);
  for (const auto& [rows, columns] : {std::pair{4, 8}, {4, 4}, {2, 8}, {2, 4}}) {
    if (columns % p.lanes != 0) continue;
    const Tile tile{
        .threads = 64, .rows = 8 * rows, .columns = 8 * columns, .row_units = 8, .column_units = 8};
    const Footprint footprint = staged_matmul_footprint(p, tile);
    ranking.add(tile, 1 / footprint.multiplies_per_load, 0,
                footprint.registers - most_registers(profile.core, tile.threads));
  }
  return std::move(ranking).best_first();
}

}  // namespace

Footprint staged_matmul_footprint(const Product& p, const Tile& tile) {
  const double rows = real(tile.rows) / tile.row_units;
  const double columns = real(tile.columns) / tile.column_units;
  const double multiplies_per_load = rows * columns / (rows + columns);
  if (tile.depth == 0)
    return {16 + rows * (columns + 4 + std::min(p.gathers.value(), 2)), multiplies_per_load};
  const Step step(p, tile);
  // For addresses, and for decoding.
  constexpr int kMostForScalars = 16;
  const int64_t holes =
      8 + std::min(p.epilogue, kMostForScalars) + 2 * step.a_loads * p.gathers.value();
  // Compilers read a fragment of the second operand ahead, beside the one in use.
  const int second = p.uses_matrix_units ? p.fragment.k * p.fragment.n / p.unit_threads : 0;
  return {real(registers_of(tile, step) + holes + second), multiplies_per_load};
}

std::vector<Tile> staged_matmul_tiles(const Product& p, const DeviceProfile& profile) {
  if (!p.uses_matrix_units && !profile.tuning.fast_shared_memory) return register_tiles(p, profile);
  Ranking ranking(profile);
  const StagedCosts costs{
      {profile.costs, p.uses_matrix_units ? "matmul.cooperative" : "matmul.scalar"}};
  const auto try_units = [&](Tile tile) {
    const int units = tile.threads / p.unit_threads;
    for (tile.depth_units = 1; tile.depth_units <= std::min(units, 16); tile.depth_units *= 2) {
      for (tile.row_units = 1; tile.row_units * tile.depth_units <= units; tile.row_units *= 2) {
        tile.column_units = units / (tile.row_units * tile.depth_units);
        Tile fitted = tile;
        if (!fit_staged(p, profile.limits, fitted)) continue;
        const Step step(p, fitted);
        ranking.add(fitted, staged_time(p, profile, costs, fitted),
                    tile.prefetch * (step.multiplies() + static_cast<double>(step.loads)) +
                        tile.depth_units + step.accumulators / 4.0,
                    staged_matmul_footprint(p, fitted).registers -
                        most_registers(profile.core, tile.threads));
      }
    }
  };
  const int least_threads = p.uses_matrix_units ? std::min(4 * p.unit_threads, 128) : 64;
  for (const int threads : sizes_for(4 * least_threads, least_threads, 512)) {
    if (threads > profile.limits.workgroup_invocations) break;
    for (const int rows : sides_for(p, p.rows, p.fragment.m)) {
      for (const int columns : sides_for(p, p.columns, p.fragment.n)) {
        for (const int depth : sizes_for(p.depth, 4 * p.operand_lanes, 32 * p.operand_lanes)) {
          // For each number of rounds, only the least prefetch that gives it.
          const int64_t steps = ceil_div(p.depth, depth);
          for (const int prefetch : {1, 2, 3, 4, 5, 6, 8, 9}) {
            if (ceil_div(steps, ceil_div(steps, prefetch)) != prefetch) continue;
            try_units({.threads = threads,
                       .rows = rows,
                       .columns = columns,
                       .depth = depth,
                       .prefetch = prefetch});
          }
        }
      }
    }
  }
  return std::move(ranking).best_first();
}

}  // namespace pumice::templates
