// Lists the attention tiles that fit a device, and ranks them by a rough model of one core's time.
#include "kernels/attention/tiles.h"

#include <bit>

#include "kernels/products/fragments.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

struct StagedAttentionCosts {
  CostGroup named;
  double element = named("element");
  double cooperative_row = named("cooperative_row");
  double scalar_row = named("scalar_row");
  double scalar_multiply = named("scalar_multiply");
  double step_latency = named("step_latency");
};

struct FragmentAttentionCosts {
  CostGroup named;
  double width = named("width");
  double rows = named("rows");
  double staged_byte = named("staged_byte");
  double start = named("start");
  double step_latency = named("step_latency");
  double work_latency = named("work_latency");
  double depth_unit = named("depth_unit");
  double uneven_factor = named("uneven_factor");
};

struct LongAttentionCosts {
  CostGroup named;
  double multiply = named("multiply");
  double read = named("read");
  double score = named("score");
  double staged = named("staged");
  double start = named("start");
  double step_latency = named("step_latency");
};

int64_t head_elements(const Product& p) {
  return round_up(p.depth, kUnitDepth) + round_up(p.columns, kUnitDepth);
}

// For each key: what the units do, and the staging that they share.
double long_attention_time(const Product& p, const DeviceProfile& profile,
                           const LongAttentionCosts& cost, const Tile& tile, double registers,
                           int64_t shared) {
  const int64_t groups = p.batch * ceil_div(p.rows, tile.rows);
  const Occupancy core(profile, groups, tile.threads, registers, shared);
  const double steps = real(ceil_div(p.keys, tile.depth));
  const double width = real(head_elements(p)) / 128;
  const double own_rows = real(tile.rows) / tile.row_units / 16;
  const double for_unit = width * (cost.multiply * own_rows + cost.read) + cost.score * own_rows;
  const double busy =
      steps * tile.depth / kUnitDepth * (core.units * for_unit + core.groups * cost.staged * width);
  return busy + core.waves * (cost.start + steps * cost.step_latency);
}

void add_long_tiles(const Product& p, const DeviceProfile& profile, Ranking& ranking) {
  const LongAttentionCosts costs{{profile.costs, "attention.long"}};
  for (const int units : {4, 8, 12}) {
    for (const int fragments : {1, 2}) {
      for (const int keys : {32, 64, 128}) {
        const Tile tile{.threads = units * kUnitThreads,
                        .rows = units * fragments * 16,
                        .depth = keys,
                        .row_units = units,
                        .in_fragments = true,
                        .shares_operands = true};
        const double registers = attention_footprint(p, tile).registers;
        const int64_t shared = 2 * head_elements(p) * keys;
        const int64_t spare =
            kVectorBytes + (profile.tuning.emulate_matrix_registers ? 24 * tile.threads : 0);
        if (tile.threads <= profile.limits.workgroup_invocations &&
            registers <= most_registers(profile.core, tile.threads) &&
            shared + spare <= profile.limits.shared_memory_bytes && tile.rows < 2 * p.rows &&
            keys < 2 * p.keys)
          ranking.add(tile, long_attention_time(p, profile, costs, tile, registers, shared),
                      2 + fragments * keys);
      }
    }
  }
}

// Of one thread, in a staged tile.
int queries_of(const Tile& tile) { return tile.rows * tile.columns / tile.threads; }

double attention_time(const Product& p, const DeviceProfile& profile,
                      const FragmentAttentionCosts& cost, const Tile& tile, int registers,
                      int64_t shared) {
  const Occupancy core(profile, p.batch * ceil_div(p.rows, tile.rows), tile.threads, registers,
                       shared);
  const double steps = real(ceil_div(p.keys, tile.depth));
  const double width = real(round_up(p.depth, kUnitDepth) + round_up(p.columns, 64)) / 128;
  const double own_rows = real(tile.rows) / tile.row_units / 16;
  const double busy = core.units * steps * (cost.width * width + cost.rows * own_rows) +
                      core.groups * real(shared) * cost.staged_byte;
  const double waiting = cost.start +
                         steps * (cost.step_latency + cost.work_latency * own_rows * width) +
                         cost.depth_unit * tile.depth_units;
  const bool loads_schedulers_evenly =
      core.groups < 2 || std::has_single_bit(static_cast<unsigned>(tile.depth_units));
  return std::hypot(busy, core.waves * waiting) *
         (loads_schedulers_evenly ? 1 : cost.uneven_factor);
}

}  // namespace

int attention_head_multiple(const MatrixShape& fragment, int operand_lanes) {
  return std::max({operand_lanes, fragment.n, fragment.k});
}

Footprint attention_footprint(const Product& p, const Tile& tile) {
  if (tile.is_vector) return {real(40 + 12 * p.operand_lanes), 1};
  if (tile.shares_operands) {
    const int64_t query = round_up(p.depth, kUnitDepth);
    const int64_t value = round_up(p.columns, kUnitDepth);
    const int rows = tile.rows / tile.row_units;
    const int64_t fetched = 16 * ceil_div(tile.depth * std::max(query, value) / 32, tile.threads);
    return {real(24 + rows / 16 * (query / 4 + value / 2 + tile.depth / 2) + fetched), real(rows)};
  }
  if (tile.in_fragments) {
    const int64_t query = round_up(p.depth, kUnitDepth);
    const int64_t value = round_up(p.columns, 64);
    const int rows = tile.rows / tile.row_units;
    // Queries, results and scores; then keys and values, which are never all held at once.
    const int64_t registers =
        20 + rows / 16 * (query / 4 + value / 2 + 16) + (query + value) * 3 / 8;
    return {real(registers), real(rows)};
  }
  const int multiple = attention_head_multiple(p.fragment, p.operand_lanes);
  const int64_t width = round_up(std::max(p.depth, p.columns), multiple);
  // Each load has 4 words, and as many for its places among the keys, the values and shared memory.
  const int64_t fetched = 8 * ceil_div(tile.depth * width / p.operand_lanes, tile.threads);
  const int64_t results = 4 * ceil_div(round_up(p.columns, multiple) / 4, tile.columns);
  const int keys = std::max(tile.depth / tile.columns, p.operand_lanes);
  if (p.uses_matrix_units) {
    const int sums = tile.rows * p.fragment.n / p.unit_threads;
    return {real(52 + fetched + results + 2 * keys + sums),
            real(tile.rows * p.fragment.n) / (tile.rows + p.fragment.n)};
  }
  // Scores with their biases, and then the sums of a block, come on top of the results.
  const int queries = queries_of(tile);
  const int64_t held = results + std::max<int64_t>(2 * keys, results) + 8;
  return {real(44 + fetched + queries * held),
          2 / (2.0 / queries + 1.0 / keys + 1 / real(results))};
}

std::vector<Tile> staged_attention_tiles(const Product& p, const DeviceProfile& profile) {
  const int multiple = attention_head_multiple(p.fragment, p.operand_lanes);
  const int64_t query_vectors = round_up(p.depth, multiple) / p.operand_lanes + 1;
  const int64_t value_vectors = round_up(p.columns, multiple) / p.operand_lanes + 1;
  const auto fits = [&](const Tile& tile) {
    int64_t vectors = tile.rows * query_vectors +
                      tile.depth * std::max(query_vectors, value_vectors) +
                      tile.rows * (tile.depth / p.operand_lanes + 1) + tile.rows * tile.columns / 4;
    if (p.uses_matrix_units) {
      vectors += tile.rows * (std::max<int64_t>(tile.depth, round_up(p.columns, multiple)) / 4 + 2);
    } else {
      vectors += tile.columns * p.operand_lanes > tile.depth ? tile.rows * tile.columns : 1;
    }
    return (vectors + 1) * kVectorBytes <= profile.limits.shared_memory_bytes &&
           tile.threads % p.unit_threads == 0 &&
           tile.threads <= std::min<int64_t>(256, profile.limits.workgroup_invocations);
  };
  const StagedAttentionCosts cost{{profile.costs, "attention.staged"}};
  const auto cycles = [&](const Tile& tile) {
    const auto per_core =
        static_cast<double>(ceil_div(p.batch * ceil_div(p.rows, tile.rows), profile.cores));
    const auto steps = static_cast<double>(ceil_div(p.keys, tile.depth));
    const double reads = std::max(
        cost.scalar_row / attention_footprint(p, tile).multiplies_per_load, cost.scalar_multiply);
    const int keys = std::max(tile.depth, tile.columns * p.operand_lanes);
    const double work =
        static_cast<double>(tile.depth * p.depth + keys * p.columns) *
        (cost.element + tile.rows * (p.uses_matrix_units ? cost.cooperative_row : reads));
    const double busy =
        per_core * work * std::max(1.0, 256 / (tile.threads * std::min(per_core, 4.0)));
    return steps * (busy + std::ceil(per_core / 4) * cost.step_latency);
  };

  Ranking ranking(profile);
  for (int rows = std::max(8, p.fragment.m); rows <= 64; rows *= 2) {
    for (int keys = std::max(16, multiple); keys <= 128; keys *= 2) {
      // This many threads share each query. Beyond one for each vector of keys, some repeat the
      // softmax, which pays only while each still has many results.
      const int64_t most_sharing = std::max<int64_t>(keys / p.operand_lanes, p.columns / 8);
      for (int sharing = 2;
           sharing <= std::min<int64_t>(most_sharing, p.uses_matrix_units ? p.unit_threads : 16);
           sharing *= 2) {
        for (int queries = 1; queries <= (p.uses_matrix_units ? 1 : 4); queries *= 2) {
          const Tile tile{
              .threads = rows / queries * sharing, .rows = rows, .columns = sharing, .depth = keys};
          if (!fits(tile) || (queries > 1 && tile.threads < 64)) continue;
          ranking.add(
              tile, cycles(tile), 1.0 * queries * keys / sharing + 256.0 * keys / tile.threads,
              attention_footprint(p, tile).registers - most_registers(profile.core, tile.threads));
        }
      }
    }
  }
  return std::move(ranking).best_first();
}

std::vector<Tile> fragment_attention_tiles(const Product& p, const DeviceProfile& profile) {
  const auto value = static_cast<int>(round_up(p.columns, 64));
  const FragmentAttentionCosts costs{{profile.costs, "attention.fragments"}};
  Ranking ranking(profile);
  for (Tile tile : divisions(profile, {1})) {
    if (tile.depth_units > 1 && tile.depth - kUnitDepth >= p.keys) continue;
    for (const int fragments : {1, 2}) {
      tile.rows = 16 * fragments * tile.row_units;
      const auto registers = static_cast<int>(attention_footprint(p, tile).registers);
      const int64_t shared = int64_t{tile.depth_units} * tile.rows * (value / 4 + 1) * kVectorBytes;
      const int64_t spare =
          kVectorBytes + (profile.tuning.emulate_matrix_registers ? 24 * tile.threads : 0);
      if (registers <= most_registers(profile.core, tile.threads) &&
          shared + spare <= profile.limits.shared_memory_bytes &&
          tile.rows < 2 * std::max<int64_t>(p.rows, 9)) {
        ranking.add(tile, attention_time(p, profile, costs, tile, registers, shared), fragments);
      }
    }
  }
  add_long_tiles(p, profile, ranking);
  return ranking.empty() ? std::vector<Tile>() : std::move(ranking).best_first();
}

std::vector<Tile> vector_attention_tiles(const Product& p, const DeviceProfile& profile) {
  const int team = power_of_two_above(ceil_div(std::max(p.depth, p.columns), p.operand_lanes));
  if (p.rows > 1 || !p.may_use_subgroups || team > profile.subgroup_size) return {};
  // Enough threads to take all the keys at once, or else to fill the cores.
  const double wanted = std::min({256.0, real(team * ceil_div(p.keys, p.operand_lanes)),
                                  std::max(512.0 * profile.cores / real(p.batch), 64.0)});
  Ranking ranking(profile);
  for (int threads = profile.subgroup_size;
       threads <= most_threads(profile, std::min(512, 16 * profile.subgroup_size)); threads *= 2) {
    const Tile tile{.threads = threads,
                    .columns = team,
                    .depth = threads / team * p.operand_lanes,
                    .is_vector = true};
    if (attention_footprint(p, tile).registers <= most_registers(profile.core, threads))
      ranking.add(tile, std::abs(std::log2(threads / wanted)), 0);
  }
  return ranking.empty() ? std::vector<Tile>() : std::move(ranking).best_first();
}

}  // namespace pumice::templates
