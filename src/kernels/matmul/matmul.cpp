// Matrix products, and so convolutions, whose first operand is a view of patches.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/matmul/tiles.h"

namespace pumice::templates {
namespace {

int gather_weight(const Kernel& kernel) {
  const Scalar& a = kernel.scalars[kernel.operands[0]];
  const Expr first = a.index - Expr::index(index_id::kLane, kernel.operand_lanes);
  if (a.kind != Scalar::Kind::Load || first.uses_index(index_id::kLane) ||
      a.guard.uses_index(index_id::kLane))
    return 4;
  return a.guard == 1 ? 0 : 1;
}

class MatmulTemplate final : public TiledProduct {
  std::string_view name() const override { return "matmul"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Matmul, prim::GroupedMatmul>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    Kernel kernel = outline_product(*this, builder, group, true);
    fill_product(kernel, builder, group, destinations, builder.widest_lanes(destinations));
    return kernel;
  }

  void describe(const Kernel& kernel, Problem& problem) const override {
    constexpr int kPlainScalars = 5;
    problem.gathers = gather_weight(kernel);
    problem.epilogue = std::max(static_cast<int>(kernel.scalars.size()) - kPlainScalars, 0);
    if (!is_grouped(kernel)) return;
    // Runs differ, and a tile that just fits the average would leave half of them a second one.
    problem.batch = std::min(problem.keys, problem.rows);
    problem.rows = ceil_div(problem.rows + problem.rows / 4, problem.batch);
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    const Product p(problem, profile);
    return p.may_use_fragments ? fragment_matmul_tiles(p, profile)
                               : staged_matmul_tiles(p, profile);
  }

  Footprint footprint(const Problem& problem, const Tile& tile,
                      const DeviceProfile& profile) const override {
    const Product p(problem, profile);
    return tile.in_fragments ? fragment_matmul_footprint(p, tile)
                             : staged_matmul_footprint(p, tile);
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    if (!is_grouped(kernel)) return product_grid(kernel, tile);
    return (kernel.rows / tile.rows + kernel.keys) * ceil_div(kernel.columns, tile.columns);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    const bool is_staged = !tile.in_fragments && tile.depth != 0;
    const auto operands = is_staged ? glsl::staged_operand_functions : glsl::operand_functions;
    const std::string holes =
        glsl::filled_holes(kernel, tile, profile, memory, operands(kernel, memory, 2)) +
        row_definitions(kernel, memory);
    if (tile.in_fragments) return holes + embedded::fragments + embedded::matmul_fragments;
    return holes + embedded::sums + (is_staged ? embedded::matmul : embedded::matmul_registers);
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("matmul {} {}x{}x{}{}{}{}", tier_of(kernel, tile), tile.rows, tile.columns,
                       std::max(tile.depth, 4), path_of(tile), integers_of(kernel),
                       is_grouped(kernel) ? " grouped" : "");
  }

  std::string rule(const Kernel& kernel, const DeviceProfile& profile) const override {
    return kernel.uses_matrix_units || profile.tuning.fast_shared_memory
               ? TiledProduct::rule(kernel, profile)
               : "shared memory is no faster than the cache here";
  }
};

}  // namespace

const Template& matmul_template() {
  static const MatmulTemplate instance;
  return instance;
}

}  // namespace pumice::templates
