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
  double decode = named("decode");
  double multiply = named("multiply");
  double staged_byte = named("staged_byte");
  double result = named("result");
  double result_epilogue = named("result_epilogue");
  double arrival = named("arrival");
  double a_arrival_factor = named("a_arrival_factor");
  double multiply_latency = named("multiply_latency");
  double load_latency = named("load_latency");
  double gather_latency = named("gather_latency");
  double decode_latency = named("decode_latency");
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

struct SharingCosts {
  CostGroup named;
  double read = named("read");
  double multiply = named("multiply");
  double load_a = named("load_a");
  double gather = named("gather");
  double arrival = named("arrival");
  double start = named("start");
  double round = named("round");
  double single_round = named("single_round");
  double multiply_latency = named("multiply_latency");
  double lone_factor = named("lone_factor");
};

// What one thread of a product holds and does.
struct Share {
  Share(const Product& p, const Tile& tile)
      : a_loads(tile.rows / tile.row_units / 8),
        b_loads(tile.columns / tile.column_units / 8),
        multiplies(a_loads * b_loads),
        items(finished_items(tile, p.lanes)),
        registers(28 + a_loads + 2 * multiplies + 4 * tile.prefetch * (a_loads + b_loads)),
        sums_bytes(tile.passes == 0 ? 0
                                    : int64_t{tile.depth_units} * tile.rows / tile.passes *
                                          (tile.columns / 4 + 1) * kVectorBytes),
        shared(sums_bytes) {
    if (!tile.shares_operands) return;
    const int round_vectors = tile.rows * tile.depth * tile.prefetch / kVectorHalves;
    a_fetches = 2 * static_cast<int>(ceil_div(round_vectors / 2, tile.threads));
    registers = 36 + 2 * multiplies + 4 * a_fetches +
                b_loads * (p.decodes_halves ? 4 + 4 * tile.prefetch : 8 * tile.prefetch);
    shared = std::max(sums_bytes, int64_t{tile.copies} * round_vectors * kVectorBytes);
  }
  int a_loads, b_loads, multiplies, items, registers;
  int a_fetches = 0;  // in a round, for all the units
  int64_t sums_bytes, shared;
};

// A core's time is a soft maximum of how long it is busy, how long its operands take to arrive and
// how long its workgroups wait, plus the fetching of code.
class Estimate {
 public:
  Estimate(const Product& p, const DeviceProfile& profile) : p_(p), profile_(profile) {}

  double time_of(const Tile& tile) const {
    const Share share(p_, tile);
    const Loop loop = tile.shares_operands ? sharing_loop(tile, share) : direct_loop(tile, share);
    const double epilogue = p_.epilogue;
    const int64_t groups =
        p_.batch * ceil_div(p_.rows, tile.rows) * ceil_div(p_.columns, tile.columns);
    const Occupancy core(profile_, groups, tile.threads, loop.registers, share.shared);
    const double rounds = real(ceil_div(p_.depth, int64_t{tile.depth} * tile.prefetch));
    const double b_loads = tile.prefetch * share.b_loads;
    const double decodes = p_.decodes_halves ? b_loads : 0;

    const double results_busy =
        cost_.staged_byte * real(share.sums_bytes * tile.passes) +
        (cost_.result + cost_.result_epilogue * epilogue) * tile.rows * tile.columns;
    const double busy =
        core.units * rounds * (loop.busy + cost_.load_b * b_loads + cost_.decode * decodes) +
        core.groups * results_busy;
    const double arriving = real(ceil_div(groups, profile_.cores)) * loop.arrival * real(p_.depth);
    const double waiting =
        loop.start + rounds * (loop.wait + cost_.decode_latency * decodes) +
        cost_.unit_start * tile.threads / kUnitThreads +
        share.items * (cost_.item_latency + cost_.item_depth_latency * tile.depth_units +
                       cost_.item_epilogue_latency * epilogue);
    const double spilling =
        1 + cost_.spill_factor *
                std::max(loop.registers / most_registers(profile_.core, tile.threads) - 0.9, 0.0);
    // Shared memory is taken from the cache, which loads in flight need.
    const bool is_lopsided =
        tile.threads > 64 && tile.threads % (kSchedulersPerCore * kUnitThreads) != 0;
    const double crowding = 1 + cost_.crowding_factor * core.shared_fraction +
                            (is_lopsided ? cost_.lopsided_factor : 0);
    // Decoding needs nothing from shared memory, and so goes on through a barrier.
    const bool stalls = tile.shares_operands && core.together == 1 && !p_.decodes_halves;
    const double stalling = stalls ? 1 + sharing_.lone_factor : 1;
    return std::hypot(busy, arriving, core.waves * waiting) * spilling * crowding * stalling +
           cost_.code * loop.code +
           cost_.epilogue_code * (rolls_epilogue(share.items, p_.epilogue) ? 2 : share.items) *
               epilogue;
  }

 private:
  struct Loop {
    double registers;  // that the compiler is likely to take, which decides how many share a core
    double busy;       // for each unit and round, but for B
    double wait;       // for each round
    double start;
    double arrival;  // for each element of the depth
    double code;
  };

  // In the code of one multiply, which is about three instructions.
  double b_code() const { return p_.decodes_halves ? 9 : 1; }

  Loop direct_loop(const Tile& tile, const Share& share) const {
    const double gathering = p_.gathers.value();
    const double a = share.a_loads;
    const double b = share.b_loads;
    const double step_wait = cost_.multiply_latency * share.multiplies +
                             cost_.load_latency * (a + b) + cost_.gather_latency * a * gathering;
    return {.registers = share.registers + (tile.copies - 1) * cost_.overlap_registers * (a + b) +
                         cost_.address_registers * a * std::min(gathering, 2.0) +
                         (tile.passes == 0 ? cost_.item_registers * share.items : 0),
            .busy = tile.prefetch * (a * (cost_.load_a + cost_.gather * gathering) +
                                     cost_.multiply * share.multiplies),
            .wait = (tile.copies == 1 ? cost_.round : cost_.overlapped_round) +
                    tile.prefetch * step_wait,
            .start = cost_.start,
            .arrival = cost_.arrival * (cost_.a_arrival_factor * tile.rows + tile.columns),
            .code = tile.prefetch * tile.copies *
                    (share.multiplies + a * (1 + gathering) + b * b_code())};
  }

  Loop sharing_loop(const Tile& tile, const Share& share) const {
    constexpr int kLeastInOneCopy = 64;  // multiplies. With fewer, the last round is written out.
    const double gathering = p_.gathers.value();
    const double fetch_code = tile.prefetch * share.b_loads + share.a_fetches * (4 + gathering);
    const double round_code =
        tile.prefetch * (share.multiplies + share.a_loads / 2.0 + share.b_loads * (b_code() - 1));
    return {.registers = share.registers + 2 * share.a_fetches * std::min(gathering, 2.0),
            .busy = tile.prefetch *
                        (sharing_.read * share.a_loads + sharing_.multiply * share.multiplies) +
                    share.a_fetches * (sharing_.load_a + sharing_.gather * gathering),
            .wait = (tile.copies == 1 ? sharing_.single_round : sharing_.round) +
                    tile.prefetch * sharing_.multiply_latency * share.multiplies,
            .start = sharing_.start,
            .arrival = sharing_.arrival * (tile.rows + tile.columns),
            .code = 2 * fetch_code + round_code * (share.multiplies < kLeastInOneCopy ? 2 : 1)};
  }

  const Product& p_;
  const DeviceProfile& profile_;
  FragmentCosts cost_{{profile_.costs, "matmul.fragments"}};
  SharingCosts sharing_{{profile_.costs, "matmul.sharing"}};
};

class TileList {
 public:
  TileList(const Product& p, const DeviceProfile& profile) : p_(p), profile_(profile) {}

  std::vector<Tile> best_first() && {
    for (const Tile& division : divisions(profile_, {1, 2, 3, 4})) {
      if (division.depth_units > 1 && division.depth - kUnitDepth >= p_.depth) continue;
      for (const Tile& tile : sizes_of(division, 16, 64)) add_direct(tile);
    }
    for (Tile division : divisions(profile_, {2, 3, 4, 6, 8})) {
      if (division.threads < 3 * kUnitThreads || division.row_units > 4 ||
          division.depth_units > 4 ||
          (division.depth_units > 1 && int64_t{2} * division.depth > p_.depth))
        continue;
      division.shares_operands = true;
      for (const Tile& tile : sizes_of(division, division.row_units == 1 ? 16 : 64, 128))
        add_sharing(tile);
    }
    return std::move(ranking_).best_first();
  }

 private:
  // With units of so many rows, and no larger than the problem needs.
  std::vector<Tile> sizes_of(Tile tile, int fewest_rows, int most_rows) const {
    std::vector<Tile> tiles;
    for (int rows = fewest_rows; rows <= most_rows; rows += 16) {
      for (int columns = 16; columns <= 64; columns += 16) {
        tile.rows = rows * tile.row_units;
        tile.columns = columns * tile.column_units;
        if (tile.rows < 2 * std::max<int64_t>(p_.rows, 9) &&
            tile.columns < 2 * std::max<int64_t>(p_.columns, 17) && p_.suits_sequel(tile))
          tiles.push_back(tile);
      }
    }
    return tiles;
  }

  void add_direct(Tile tile) {
    constexpr int kLargestTile = 192 * 128;  // Larger ones never won.
    const int64_t steps = std::max<int64_t>(ceil_div(p_.depth, tile.depth), 1);
    const int joined_steps = p_.decodes_halves ? 2 : 1;
    for (tile.prefetch = 1; tile.prefetch <= 6 && tile.rows * tile.columns <= kLargestTile;
         ++tile.prefetch) {
      // For each number of rounds, only the least prefetch that gives it.
      if (round_up(ceil_div(steps, ceil_div(steps, tile.prefetch)), joined_steps) != tile.prefetch)
        continue;
      for (tile.copies = 1; tile.copies <= (steps > tile.prefetch ? 2 : 1); ++tile.copies) {
        const bool needs_no_pass = add_without_passes(tile);
        if (!needs_no_pass || p_.lanes == 4) add_with_passes(tile, 16);
      }
    }
  }

  void add_sharing(Tile tile) {
    for (tile.prefetch = 2;
         tile.prefetch <= 8 && int64_t{tile.depth} * (tile.prefetch - 2) < p_.depth;
         tile.prefetch += 2) {
      tile.copies = p_.depth > int64_t{tile.depth} * tile.prefetch ? 2 : 1;
      tile.passes = 0;
      if (!fits(tile)) tile.copies = 1;
      if (!add_without_passes(tile)) add_with_passes(tile, 32);
    }
  }

  bool fits(const Tile& tile) const {
    const Share share(p_, tile);
    const int64_t spare = emulation_bytes(profile_, tile.threads);
    return share.registers <= std::min(tile.shares_operands ? 252 : 244,
                                       most_registers(profile_.core, tile.threads)) &&
           share.shared + spare + p_.extra_bytes(tile) <= profile_.limits.shared_memory_bytes;
  }

  // Each thread finishes its own sums. False if it cannot.
  bool add_without_passes(Tile tile) {
    tile.passes = 0;
    const bool can =
        tile.depth_units == 1 && p_.lanes >= 4 && 2 * Share(p_, tile).b_loads % p_.lanes == 0;
    if (can && fits(tile)) add(tile);
    return can;
  }

  // With the fewest passes through shared memory that fit.
  void add_with_passes(Tile tile, int most_items) {
    const int a_loads = tile.rows / tile.row_units / 8;
    for (tile.passes = 1; tile.passes <= std::min(a_loads, 4); ++tile.passes) {
      if (a_loads % tile.passes != 0 || !fits(tile)) continue;
      if (Share(p_, tile).items <= most_items) add(tile);
      return;
    }
  }

  void add(const Tile& tile) {
    ranking_.add(tile, estimate_.time_of(tile), tile.prefetch * Share(p_, tile).multiplies);
  }

  const Product& p_;
  const DeviceProfile& profile_;
  Estimate estimate_{p_, profile_};
  Ranking ranking_{profile_};
};

}  // namespace

int finished_items(const Tile& tile, int lanes) {
  if (tile.passes == 0) return tile.rows * tile.columns / lanes / tile.threads;
  return tile.passes *
         static_cast<int>(ceil_div(tile.rows / tile.passes * tile.columns / lanes, tile.threads));
}

Footprint fragment_matmul_footprint(const Product& p, const Tile& tile) {
  const Share share(p, tile);
  return {real(share.registers), 8 * real(share.multiplies) / (share.a_loads + share.b_loads)};
}

std::vector<Tile> fragment_matmul_tiles(const Product& p, const DeviceProfile& profile) {
  return TileList(p, profile).best_first();
}

}  // namespace pumice::templates
