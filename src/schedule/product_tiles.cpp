// Lists the tiles that fit a device, and ranks them by a model of one core's time.
#include "schedule/product_tiles.h"

#include <algorithm>
#include <cmath>

namespace pumice {
namespace {

constexpr int kVectorBytes = 16;

struct Problem {
  Problem(const Kernel& kernel, const DeviceProfile& profile, const Sizes& sizes)
      : profile(profile),
        fragment(fragment_of(kernel, profile)),
        unit_threads(kernel.uses_matrix_units ? profile.subgroup_size : 1),
        lanes(kernel.operand_lanes),
        batch(kernel.batch.evaluate(sizes)),
        rows(kernel.rows.evaluate(sizes)),
        columns(kernel.columns.evaluate(sizes)),
        depth(kernel.depth.evaluate(sizes)),
        keys(kernel.keys.evaluate(sizes)) {}

  bool is_cooperative() const { return lanes == 8; }

  const DeviceProfile& profile;
  MatrixShape fragment;
  int unit_threads;
  int lanes;
  int64_t batch, rows, columns, depth, keys;
};

int64_t operand_bytes(const Problem& p, const Tile& tile) {
  return int64_t{tile.rows + tile.columns} * (tile.depth / p.lanes + 1) * kVectorBytes;
}

int64_t staging_bytes(const Tile& tile) {
  return int64_t{tile.depth_units} * (tile.rows / tile.passes) * (tile.columns / 4 + 2) *
         kVectorBytes;
}

int loads_per_step(const Problem& p, const Tile& tile) {
  const int64_t vectors = tile.depth / p.lanes;
  return static_cast<int>(ceil_div(tile.rows * vectors, tile.threads) +
                          ceil_div(tile.columns * vectors, tile.threads));
}

int accumulators(const Tile& tile) {
  return tile.rows * tile.columns * tile.depth_units / tile.threads;
}

// Completes a tile whose extents and units are set, unless it cannot fit.
bool fit(const Problem& p, Tile& tile) {
  const int64_t shared = p.profile.limits.shared_memory_bytes;
  const int row_fragments = tile.rows / (tile.row_units * p.fragment.m);
  const int column_fragments = tile.columns / (tile.column_units * p.fragment.n);
  if (row_fragments < 1 || column_fragments < 1 || tile.depth < tile.depth_units * p.fragment.k ||
      tile.depth / p.lanes > tile.threads || operand_bytes(p, tile) > shared ||
      accumulators(tile) > (p.is_cooperative() ? 128 : 64) ||
      loads_per_step(p, tile) * tile.prefetch > 24) {
    return false;
  }
  tile.copies = p.depth > tile.depth && 2 * operand_bytes(p, tile) <= shared ? 2 : 1;
  while (tile.passes < row_fragments && staging_bytes(tile) > shared) tile.passes *= 2;
  return staging_bytes(tile) <= shared;
}

double matmul_cycles(const Problem& p, const Tile& tile) {
  const auto real = [](auto value) { return static_cast<double>(value); };
  const int64_t groups = p.batch * ceil_div(p.rows, tile.rows) * ceil_div(p.columns, tile.columns);
  const double per_core = real(ceil_div(groups, p.profile.cores));
  const double steps = real(ceil_div(p.depth, tile.depth));
  const double registers = 40 + accumulators(tile) + 4 * loads_per_step(p, tile) * tile.prefetch;
  const double resident = std::clamp(std::floor(65536 / (registers * tile.threads)), 1.0, 4.0);
  const double element = real(kVectorBytes) / p.lanes;

  const double fetched = (tile.rows + tile.columns) * tile.depth * element;
  const double reread = real(tile.rows * tile.column_units + tile.columns * tile.row_units) *
                        tile.depth * element / (p.is_cooperative() ? 1 : 4);
  const double multiplied =
      real(tile.rows) * tile.columns * tile.depth / (p.is_cooperative() ? 1024 : 100);
  const double busy = steps * std::max({fetched / 40, (fetched + reread) / 100, multiplied}) +
                      real(tile.rows) * tile.columns * (tile.depth_units + 2) / 24;
  const double waiting = steps * (100 + 600.0 / tile.prefetch) + 500 * tile.passes;
  const double underused = std::max(1.0, 256 / (tile.threads * std::min(per_core, resident)));
  return per_core * busy * std::sqrt(underused) + std::ceil(per_core / resident) * waiting;
}

// What a slow compiler adds, which follows the length of the unrolled code.
double compile_cycles(const Problem& p, double unrolled) {
  return p.profile.tuning.slow_compiler ? 1e9 * unrolled : 0;
}

double unrolled_length(const Problem& p, const Tile& tile) {
  const double fragments =
      1.0 * accumulators(tile) * p.unit_threads / (p.fragment.m * p.fragment.n);
  const double multiplies = fragments * tile.depth / (tile.depth_units * p.fragment.k);
  return tile.prefetch * (multiplies + loads_per_step(p, tile)) + tile.depth_units +
         0.25 * accumulators(tile);
}

std::vector<Tile> sorted_by(std::vector<std::pair<double, Tile>> costed) {
  if (costed.empty()) fail("no tile fits the device's shared memory");
  std::ranges::sort(costed);
  std::vector<Tile> tiles;
  for (const auto& [cycles, tile] : costed) tiles.push_back(tile);
  return tiles;
}

}  // namespace

std::vector<Tile> matmul_tiles(const Kernel& kernel, const DeviceProfile& profile,
                               const Sizes& sizes) {
  const Problem p(kernel, profile, sizes);
  if (!p.is_cooperative() && !profile.tuning.fast_shared_memory) {
    return {{.threads = 64, .rows = 32, .columns = 64, .row_units = 8, .column_units = 8}};
  }
  std::vector<std::pair<double, Tile>> costed;
  const auto consider = [&](Tile tile) {
    for (tile.row_units = 1; tile.row_units * p.unit_threads <= tile.threads; tile.row_units *= 2) {
      for (tile.depth_units = 1; tile.depth_units <= 8; tile.depth_units *= 2) {
        tile.column_units = tile.threads / (p.unit_threads * tile.row_units * tile.depth_units);
        Tile fitted = tile;
        if (tile.column_units > 0 && fit(p, fitted))
          costed.emplace_back(
              matmul_cycles(p, fitted) + compile_cycles(p, unrolled_length(p, fitted)), fitted);
      }
    }
  };
  // A smaller tile that covers the whole extent makes larger ones pointless.
  const auto sizes_for = [](int64_t extent, int least, int most) {
    std::vector<int> values{least};
    while (values.back() < most && values.back() < extent) values.push_back(values.back() * 2);
    return values;
  };
  const int least_threads = p.is_cooperative() ? 2 * p.unit_threads : 64;
  for (int threads = least_threads;
       threads <= 4 * least_threads && threads <= profile.limits.workgroup_invocations;
       threads *= 2) {
    for (const int rows : sizes_for(p.rows, std::max(16, p.fragment.m), 128)) {
      for (const int columns : sizes_for(p.columns, std::max(16, p.fragment.n), 128)) {
        for (const int depth : sizes_for(p.depth, 4 * p.lanes, 32 * p.lanes)) {
          for (int prefetch = 1; prefetch <= std::min<int64_t>(4, ceil_div(p.depth, depth));
               ++prefetch) {
            consider({.threads = threads,
                      .rows = rows,
                      .columns = columns,
                      .depth = depth,
                      .prefetch = prefetch});
          }
        }
      }
    }
  }
  return sorted_by(std::move(costed));
}

std::vector<Tile> attention_tiles(const Kernel& kernel, const DeviceProfile& profile,
                                  const Sizes& sizes) {
  const Problem p(kernel, profile, sizes);
  const int multiple = attention_head_multiple(kernel, profile);
  const int64_t query_vectors = round_up(p.depth, multiple) / p.lanes + 1;
  const int64_t value_vectors = round_up(p.columns, multiple) / p.lanes + 1;
  std::vector<std::pair<double, Tile>> costed;
  for (int rows = std::max(8, p.fragment.m); rows <= 64; rows *= 2) {
    for (int keys = std::max(16, multiple); keys <= 128; keys *= 2) {
      // `columns` threads share each query.
      for (int sharing = 2;
           sharing <= std::min(keys / p.lanes, p.is_cooperative() ? p.unit_threads : 16);
           sharing *= 2) {
        const Tile tile{.threads = rows * sharing, .rows = rows, .columns = sharing, .depth = keys};
        int64_t vectors = rows * query_vectors + keys * std::max(query_vectors, value_vectors) +
                          rows * (keys / p.lanes + 1) + tile.threads / 4;
        if (p.is_cooperative())
          vectors += rows * (std::max<int64_t>(keys, round_up(p.columns, multiple)) / 4 + 2);
        if (vectors * kVectorBytes > profile.limits.shared_memory_bytes ||
            tile.threads % p.unit_threads != 0 ||
            tile.threads > std::min<int64_t>(256, profile.limits.workgroup_invocations)) {
          continue;
        }
        const auto per_core =
            static_cast<double>(ceil_div(p.batch * ceil_div(p.rows, rows), profile.cores));
        const auto steps = static_cast<double>(ceil_div(p.keys, keys));
        const auto width = static_cast<double>(p.depth + p.columns);
        const double work = keys * width * (0.1 + rows * (p.is_cooperative() ? 0.004 : 0.03));
        const double busy =
            per_core * work * std::max(1.0, 256 / (tile.threads * std::min(per_core, 4.0)));
        costed.emplace_back(steps * (busy + std::ceil(per_core / 4) * 1000) +
                                compile_cycles(p, 1.0 * keys / sharing),
                            tile);
      }
    }
  }
  return sorted_by(std::move(costed));
}

}  // namespace pumice
