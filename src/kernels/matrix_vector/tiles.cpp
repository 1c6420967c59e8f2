#include "kernels/matrix_vector/tiles.h"

#include <bit>

#include "kernels/products/fragments.h"

namespace pumice::templates {
namespace {

std::vector<Tile> plain_tiles(const Product& p, const DeviceProfile& profile) {
  constexpr int kColumns = 8;  // for each team of threads
  const double lanes_per_core = profile.costs.at("matrix_vector.lanes_in_flight");
  const int64_t vectors = ceil_div(p.depth, p.operand_lanes);
  const int64_t teams = p.batch * ceil_div(p.columns, kColumns);
  const double wanted = std::clamp(lanes_per_core / p.operand_lanes * profile.cores /
                                       static_cast<double>(std::max<int64_t>(teams, 1)),
                                   32.0, 256.0);
  // Compilers decode many weights at once, and take about this many registers for it.
  constexpr double kUsedRegisters = 256;
  const double usual_threads = std::min(256.0, profile.core.registers / kUsedRegisters);
  Ranking ranking(profile);
  for (int threads = 64; threads <= std::min<int64_t>(512, profile.limits.workgroup_invocations);
       threads *= 2) {
    if (p.may_use_subgroups && threads < profile.subgroup_size) continue;
    for (int sharing = kColumns;
         sharing <= threads && sharing < std::max<int64_t>(2 * vectors, kColumns + 1);
         sharing *= 2) {
      const Tile tile{
          .threads = threads, .columns = threads / sharing * kColumns, .depth_units = sharing};
      for (const int prefetch : {1, 2, 4}) {
        if (prefetch > 1 && int64_t{sharing} * prefetch > vectors) break;
        Tile unrolled = tile;
        unrolled.prefetch = prefetch;
        const double idle = static_cast<double>(round_up(vectors, int64_t{sharing} * prefetch)) /
                            static_cast<double>(std::max<int64_t>(vectors, 1));
        ranking.add(unrolled,
                    std::abs(std::log2(sharing / wanted)) + 2 * idle +
                        0.1 * std::abs(std::log2(threads / usual_threads)) + 0.1 * prefetch,
                    prefetch + sharing,
                    matrix_vector_registers(p, unrolled) - profile.core.thread_registers);
      }
    }
  }
  return std::move(ranking).best_first();
}

// Many units that each wait for one step do better than few that have several in flight. Those that
// share a column read long runs of it, and those of a workgroup prepare the row only once.
std::vector<Tile> coded_tiles(const Product& p, const DeviceProfile& profile) {
  constexpr int kColumns = 16;  // for each unit
  const int64_t steps = ceil_div(p.depth, int64_t{4} * p.operand_lanes);
  const double teams = real(p.batch * p.rows * ceil_div(p.columns, kColumns));
  const double wanted = std::clamp(
      profile.costs.at("matrix_vector.units_in_flight") * profile.cores / teams, 4.0, 16.0);
  Ranking ranking(profile);
  for (Tile tile : divisions(profile, {1, 2, 4, 8})) {
    const int sharing = tile.depth_units;
    if (tile.row_units > 1 || tile.threads < 4 * kUnitThreads ||
        !std::has_single_bit(static_cast<unsigned>(sharing)) || sharing >= 2 * steps)
      continue;
    tile.columns = kColumns * tile.column_units;
    const bool is_sparse = teams * sharing <= 16.0 * profile.cores;
    for (const int prefetch : {1, 2, 4}) {
      if (prefetch > 1 && int64_t{sharing} * prefetch > steps) break;
      tile.prefetch = prefetch;
      const double idle = real(round_up(steps, int64_t{sharing} * prefetch)) / real(steps);
      ranking.add(tile,
                  std::abs(std::log2(sharing / wanted)) + idle - 0.1 * std::log2(tile.threads) +
                      0.1 * std::abs(prefetch - (is_sparse ? 2 : 1)),
                  prefetch + sharing);
    }
  }
  return std::move(ranking).best_first();
}

}  // namespace

std::vector<Tile> matrix_vector_tiles(const Product& p, const DeviceProfile& profile) {
  return p.uses_matrix_units ? coded_tiles(p, profile) : plain_tiles(p, profile);
}

// Each step in flight has 16 bytes of each of eight columns, or on the matrix units of two.
double matrix_vector_registers(const Problem& p, const Tile& tile) {
  return 32 + p.operand_lanes + (tile.in_fragments ? 12 : 40) * tile.prefetch;
}

// The row as halves, a sum for each block of it, and room to spare for the rest.
int64_t coded_row_bytes(int64_t depth) {
  constexpr int64_t kSpareBytes = 2048;
  return depth * 9 / 4 + kSpareBytes;
}

}  // namespace pumice::templates
