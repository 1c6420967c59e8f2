// Lists the tiles of the matrix_registers tier, and ranks them by a model of one core's time.
#include "kernels/matmul/tiles.h"
#include "kernels/products/fragments.h"

namespace pumice::templates {
namespace {

struct FragmentCosts {
  CostGroup named;
  double load_a = named("load_a");
  double gather = named("gather");
  double load_b = named("load_b");
  double multiply = named("multiply");
  double staged_byte = named("staged_byte");
  double result = named("result");
  double result_epilogue = named("result_epilogue");
  double arrival = named("arrival");
  double a_arrival_factor = named("a_arrival_factor");
  double multiply_latency = named("multiply_latency");
  double load_latency = named("load_latency");
  double gather_latency = named("gather_latency");
  double start = named("start");
  double round = named("round");
  double overlapped_round = named("overlapped_round");
  double unit_start = named("unit_start");
  double item_latency = named("item_latency");
  double item_depth_latency = named("item_depth_latency");
  double item_epilogue_latency = named("item_epilogue_latency");
  double spill_factor = named("spill_factor");
  double crowding_factor = named("crowding_factor");
  double lopsided_factor = named("lopsided_factor");
  double code = named("code");
  double epilogue_code = named("epilogue_code");
  double overlap_registers = named("overlap_registers");
  double address_registers = named("address_registers");
  double item_registers = named("item_registers");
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
double likely_registers(const Share& share, const Tile& tile, const FragmentCosts& cost,
                        double gathering) {
  const double overlap =
      (tile.copies - 1) * cost.overlap_registers * (share.a_loads + share.b_loads);
  const double addresses = cost.address_registers * share.a_loads * std::min(gathering, 2.0);
  return share.registers + overlap + addresses +
         (tile.passes == 0 ? cost.item_registers * share.items : 0);
}

// A core's time is a soft maximum of how long it is busy, how
// long its operands take to arrive and how long its workgroups wait, plus the fetching of code.
double fragment_time(const Product& p, const DeviceProfile& profile, const Tile& tile,
                     const FragmentCosts& cost) {
  const double gathering = p.gathers.value();
  const Share share(p, tile);
  const double a = share.a_loads;
  const double b = share.b_loads;
  const double epilogue = p.epilogue;
  const double registers = likely_registers(share, tile, cost, gathering);
  const int64_t groups = p.batch * ceil_div(p.rows, tile.rows) * ceil_div(p.columns, tile.columns);
  const Occupancy core(profile, groups, tile.threads, registers, share.shared);
  const double rounds = real(ceil_div(p.depth, int64_t{tile.depth} * tile.prefetch));
  const double steps = rounds * tile.prefetch;

  const double step_busy = a * (cost.load_a + cost.gather * gathering) + cost.load_b * b +
                           cost.multiply * share.multiplies;
  const double results_busy =
      cost.staged_byte * real(share.shared * tile.passes) +
      (cost.result + cost.result_epilogue * epilogue) * tile.rows * tile.columns;
  const double busy = core.units * steps * step_busy + core.groups * results_busy;
  const double arriving = cost.arrival * real(ceil_div(groups, profile.cores)) *
                          (cost.a_arrival_factor * tile.rows + tile.columns) * real(p.depth);
  const double step_wait = cost.multiply_latency * share.multiplies + cost.load_latency * (a + b) +
                           cost.gather_latency * a * gathering;
  const double waiting =
      cost.start + rounds * (tile.copies == 1 ? cost.round : cost.overlapped_round) +
      steps * step_wait + cost.unit_start * tile.threads / kUnitThreads +
      share.items * (cost.item_latency + cost.item_depth_latency * tile.depth_units +
                     cost.item_epilogue_latency * epilogue);
  const double spilling =
      1 + cost.spill_factor *
              std::max(registers / most_registers(profile.core, tile.threads) - 0.9, 0.0);
  // Shared memory is taken from the cache, which loads in flight need.
  const bool is_lopsided =
      tile.threads > 64 && tile.threads % (kSchedulersPerCore * kUnitThreads) != 0;
  const double crowding =
      1 + cost.crowding_factor * core.shared_fraction + (is_lopsided ? cost.lopsided_factor : 0);
  const double loop_code =
      tile.prefetch * tile.copies * (share.multiplies + a * (1 + gathering) + b);
  return std::hypot(busy, arriving, core.waves * waiting) * spilling * crowding +
         cost.code * loop_code + cost.epilogue_code * share.items * epilogue;
}

// Chooses how sums reach the epilogue. Fails if the tile cannot fit.
bool fit_fragments(const Product& p, const DeviceProfile& profile, Tile& tile) {
  constexpr int kMostItems = 16;
  constexpr int kLargestTile = 192 * 128;  // Larger ones never won.
  const Share first(p, tile);
  if (first.registers > std::min(244, most_registers(profile.core, tile.threads)) ||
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

}  // namespace

Footprint fragment_matmul_footprint(const Product& p, const Tile& tile) {
  const Share share(p, tile);
  return {real(share.registers), 8 * real(share.multiplies) / (share.a_loads + share.b_loads)};
}

std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile) {
  const FragmentCosts costs{{profile.costs, "matmul.fragments"}};
  Ranking ranking(profile);
  const auto try_loops = [&](Tile tile) {
    const int64_t steps = std::max<int64_t>(ceil_div(p.depth, tile.depth), 1);
    for (const int prefetch : {1, 2, 3, 4, 5, 6}) {
      // For each number of rounds, only the least prefetch that gives it.
      if (ceil_div(steps, ceil_div(steps, prefetch)) != prefetch) continue;
      tile.prefetch = prefetch;
      tile.passes = 1;
      if (!fit_fragments(p, profile, tile)) return;
      for (tile.copies = 1; tile.copies <= (steps > prefetch ? 2 : 1); ++tile.copies) {
        ranking.add(tile, fragment_time(p, profile, tile, costs),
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

}  // namespace pumice::templates
