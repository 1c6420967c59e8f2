// Elementwise work, with any number of reductions along each row.
#include "kernels/rows/rows.h"

#include "kernels/glsl/rows.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

// The first is the rule's choice; the rest are there for the tuner.
std::vector<Tile> row_tiles(const Problem& p, const DeviceProfile& profile) {
  constexpr int kThreads = 128;
  constexpr int kThreadsPerCore = 512;
  constexpr int kCoalescedThreads = 32;
  const int64_t rows = p.rows / (p.lanes_in_columns ? 1 : p.lanes);
  // Smaller workgroups, where that brings more of the cores to work.
  const auto threads_for = [&](int columns) {
    const int fewest =
        std::max(kCoalescedThreads, p.may_use_subgroups ? profile.subgroup_size : 64);
    int threads = kThreads;
    while (threads > fewest && rows * columns < int64_t{threads} * profile.cores / 2) threads /= 2;
    return std::max(threads, columns);
  };
  if (p.is_elementwise) return {{.threads = threads_for(1), .rows = threads_for(1)}};

  const int64_t items = p.columns / (p.lanes_in_columns ? p.lanes : 1);
  const int most =
      std::min(power_of_two_above(items), most_threads(profile, p.lanes_in_columns ? 512 : 128));
  int sharing = power_of_two_above(
      ceil_div(int64_t{profile.cores} * kThreadsPerCore, std::max<int64_t>(rows, 1)));
  if (p.lanes_in_columns) {
    // A row that is read more than once stays in registers if each thread has one item of it.
    sharing = p.is_reread.value()
                  ? most
                  : std::max(std::min(sharing, power_of_two_above(items / 8)), kCoalescedThreads);
    // The product leaves few cores, which all the rows should fit at once.
    if (p.is_beside_product) sharing = kCoalescedThreads;
  } else {
    // A thread with many items to read waits for memory more than once.
    sharing = std::min(items > glsl::kShortRow ? 2 * sharing : sharing,
                       std::max(power_of_two_above(items / 8), 4));
    while (rows * sharing < int64_t{kCoalescedThreads} * profile.cores && 4 * sharing <= items)
      sharing *= 2;
  }
  std::vector<int> unrolled{glsl::most_unrolled_columns(profile)};
  if (has_few_registers(profile) && !profile.tuning.slow_compiler)
    unrolled.push_back(glsl::kShortRow);
  std::vector<Tile> tiles;
  for (const int steps : unrolled) {
    for (int columns = 1; columns <= most; columns *= 2) {
      const int threads = threads_for(columns);
      tiles.push_back(
          {.threads = threads, .rows = threads / columns, .columns = columns, .prefetch = steps});
    }
  }
  std::ranges::stable_partition(
      tiles, [&](const Tile& tile) { return tile.columns == std::min(sharing, most); });
  return tiles;
}

class RowsTemplate final : public Template {
  std::string_view name() const override { return "rows"; }

  Expr accepts(const Graph& /*graph*/, const Group& group) const override {
    return group.anchor == kNoNode ? 1 : 0;
  }

  bool can_be_sequel() const override { return true; }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    return build_rows(builder, group, destinations);
  }

  void describe(const Kernel& kernel, Problem& problem) const override {
    problem.is_reread =
        std::ranges::count(kernel.scalars, Scalar::Kind::Reduce, &Scalar::kind) > 1 ||
        kernel.stores[0].offset.uses_index(index_id::kColumn);
    problem.is_beside_product = kernel.is_beside_product && *problem.is_reread;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    return row_tiles(problem, profile);
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.rows / (kernel.lanes_in_columns ? 1 : kernel.lanes), tile.rows);
  }

  bool uses_subgroups(const Kernel& kernel, const Tile& tile,
                      const DeviceProfile& /*profile*/) const override {
    return glsl::rows_use_subgroups(kernel, tile);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return glsl::generate_rows(kernel, tile, profile.subgroup_size, memory);
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    if (kernel.columns != 1) return fmt::format("rows {}x{}", tile.rows, tile.columns);
    if (kernel.is_undo_log) return "undo log";
    return kernel.stores[0].checked.empty() ? "elementwise" : "scatter";
  }

  std::string rule(const Kernel& kernel, const DeviceProfile& profile) const override {
    return kernel.columns == 1 ? "a thread for each vector"
                               : fmt::format("enough threads for {} cores", profile.cores);
  }
};

}  // namespace

const Template& rows_template() {
  static const RowsTemplate instance;
  return instance;
}

}  // namespace pumice::templates
