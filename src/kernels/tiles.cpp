#include "kernels/tiles.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/product_tiles.h"

namespace pumice {
namespace {

using Template = Kernel::Template;

int power_of_two_above(int64_t n) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(n, 1, 1 << 20))));
}

int most_threads(const DeviceProfile& profile, int wanted) {
  return std::min(wanted,
                  static_cast<int>(std::bit_floor(uint64_t(profile.limits.workgroup_invocations))));
}

// The first is the rule's choice; the rest are there for the tuner.
std::vector<Tile> row_tiles(const Problem& p, const DeviceProfile& profile) {
  constexpr int kThreads = 128;
  constexpr int kThreadsPerCore = 512;
  constexpr int kShortRow = 32;
  constexpr int kCoalescedThreads = 32;
  if (p.is_elementwise) return {{.threads = kThreads, .rows = kThreads}};

  const int64_t rows = p.rows / (p.lanes_in_columns ? 1 : p.lanes);
  const int64_t items = p.columns / (p.lanes_in_columns ? p.lanes : 1);
  const int most =
      std::min(power_of_two_above(items), most_threads(profile, p.lanes_in_columns ? 512 : 128));
  int sharing = power_of_two_above(
      ceil_div(int64_t{profile.cores} * kThreadsPerCore, std::max<int64_t>(rows, 1)));
  if (p.lanes_in_columns) {
    // A row that is read more than once stays in registers if each thread has one item of it.
    sharing = p.is_reread
                  ? most
                  : std::max(std::min(sharing, power_of_two_above(items / 8)), kCoalescedThreads);
  } else {
    // A thread with many items to read waits for memory more than once.
    sharing = std::min(items > kShortRow ? 2 * sharing : sharing,
                       std::max(power_of_two_above(items / 8), 4));
  }
  std::vector<Tile> tiles;
  for (int columns = 1; columns <= most; columns *= 2) {
    const int threads = std::max(columns, kThreads);
    tiles.push_back({.threads = threads,
                     .rows = threads / columns,
                     .columns = columns,
                     .prefetch = profile.tuning.slow_compiler ? 1 : kShortRow});
  }
  std::ranges::stable_partition(
      tiles, [&](const Tile& tile) { return tile.columns == std::min(sharing, most); });
  return tiles;
}

}  // namespace

MatrixShape fragment_of(bool uses_matrix_units, const DeviceProfile& profile) {
  return uses_matrix_units ? profile.matrix_shapes.at(0) : MatrixShape{1, 4, 4};
}

int attention_head_multiple(const MatrixShape& fragment, int operand_lanes) {
  return std::max({operand_lanes, fragment.n, fragment.k});
}

std::vector<Tile> rank_tiles(const Problem& problem, const DeviceProfile& profile) {
  const Product p(problem, profile);
  if (p.kind == Template::Rows) return row_tiles(p, profile);
  if (p.kind == Template::MatrixVector) return matrix_vector_tiles(p, profile);
  if (p.kind == Template::Matmul || p.kind == Template::Attention) {
    const bool is_matmul = p.kind == Template::Matmul;
    if (p.may_use_fragments) {
      auto tiles = (is_matmul ? fragment_matmul_tiles : fragment_attention_tiles)(p, profile);
      if (!tiles.empty()) return tiles;
    }
    return (is_matmul ? matmul_tiles : attention_tiles)(p, profile);
  }
  const int threads = most_threads(profile, std::clamp(power_of_two_above(p.columns), 32, 512));
  return {{.threads = threads, .columns = threads}};
}

Expr workgroups_of(const Kernel& kernel, const Tile& tile) {
  if (kernel.kind == Template::Rows)
    return ceil_div(kernel.rows / (kernel.lanes_in_columns ? 1 : kernel.lanes), tile.rows);
  const bool cuts_columns =
      kernel.kind == Template::Matmul || kernel.kind == Template::MatrixVector;
  const Expr across = cuts_columns ? ceil_div(kernel.columns, tile.columns) : 1;
  return kernel.batch * ceil_div(kernel.rows, tile.rows) * across;
}

std::string rule_name(const Kernel& kernel, const DeviceProfile& profile) {
  if (kernel.kind == Template::Matmul && !kernel.uses_matrix_units &&
      !profile.tuning.fast_shared_memory) {
    return "shared memory is no faster than the cache here";
  }
  if (kernel.kind == Template::Matmul || kernel.kind == Template::Attention) {
    return fmt::format("the least estimated time on {} cores", profile.cores);
  }
  if (kernel.kind == Template::MatrixVector)
    return fmt::format("enough loads in flight for {} cores", profile.cores);
  if (kernel.kind != Template::Rows) return "a workgroup for each row";
  return kernel.columns == 1 ? "a thread for each vector"
                             : fmt::format("enough threads for {} cores", profile.cores);
}

std::string variant_name(const Kernel& kernel, const Tile& tile) {
  const char* tier =
      kernel.uses_matrix_units ? "cooperative" : (tile.depth == 0 ? "registers" : "shared");
  const char* path = tile.in_fragments ? " in registers" : "";
  switch (kernel.kind) {
    case Template::MatrixVector:
      return fmt::format("matmul vector {}x{}", tile.columns, tile.depth_units);
    case Template::Matmul:
      return fmt::format("matmul {} {}x{}x{}{}", tier, tile.rows, tile.columns,
                         std::max(tile.depth, 4), path);
    case Template::Attention:
      return fmt::format("attention {} {}x{}{}", tier, tile.rows, tile.depth, path);
    case Template::Scan: return "scan";
    case Template::Sort: return "sort";
    default: break;
  }
  if (kernel.columns != 1) return fmt::format("rows {}x{}", tile.rows, tile.columns);
  if (kernel.is_undo_log) return "undo log";
  return kernel.stores[0].checked.empty() ? "elementwise" : "scatter";
}

}  // namespace pumice
