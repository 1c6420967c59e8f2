// Matrix products, and so convolutions, whose first operand is a view of patches.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/matmul/tiles.h"
#include "kernels/products/sequel.h"
#include "kernels/products/weights.h"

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

bool decodes_halves(const Kernel& kernel) { return kernel.weight_lanes > kernel.operand_lanes; }

std::string matmul_operands(const Kernel& kernel, const Tile& tile, glsl::Memory& memory) {
  const bool is_staged = !tile.in_fragments && tile.depth != 0;
  const auto operand = [&](size_t position, bool in_halves) {
    return (in_halves ? glsl::staged_operand_functions : glsl::operand_function)(kernel, memory,
                                                                                 position);
  };
  const std::string a = operand(0, is_staged || tile.shares_operands);
  return a + (decodes_halves(kernel) ? weight_functions(kernel, memory) + embedded::half_codes
                                     : operand(1, is_staged));
}

// How many scalars it has beyond those of a plain product.
int epilogue_length(const Kernel& kernel) {
  constexpr int kPlainScalars = 5;
  const int decoding = decodes_halves(kernel) ? kernel.operands[1] - kernel.operands[0] : 0;
  const int scalars =
      kernel.sequel ? kernel.sequel->first_scalar : static_cast<int>(kernel.scalars.size());
  return std::max(scalars - decoding - kPlainScalars, 0);
}

std::string norm_functions(const Kernel& kernel, const Tile& tile, glsl::Memory& memory) {
  const prim::Matmul::Norm* norm = kernel.norm();
  if (!norm) return glsl::define("NORMALIZES", 0);
  const bool has_load = tile.in_fragments && !tile.shares_operands;
  return glsl::define("NORMALIZES", 1) + glsl::define("IS_CENTRED", norm->is_centred) +
         glsl::define("EPSILON", glsl::literal(norm->epsilon, DType::Float32)) +
         (has_load ? "" : glsl::operand_function(kernel, memory, 0)) + embedded::operand_lanes +
         embedded::row_scales;
}

std::string epilogue_loop(const Kernel& kernel, const Tile& tile) {
  const int items = finished_items(tile, kernel.lanes);
  const bool rolls = rolls_epilogue(items, epilogue_length(kernel));
  return glsl::define("ROLLS_EPILOGUE", static_cast<int>(rolls)) +
         glsl::define_repeats("FOR_ITEMS", items);
}

std::string matmul_text(const Kernel& kernel, const Tile& tile) {
  if (!tile.in_fragments)
    return std::string(embedded::sums) +
           (tile.depth != 0 ? embedded::matmul : embedded::matmul_registers);
  return epilogue_loop(kernel, tile) + embedded::fragments + embedded::matmul_fragments +
         (tile.shares_operands ? embedded::matmul_shared : embedded::matmul_direct) +
         embedded::matmul_results;
}

class MatmulTemplate final : public TiledProduct {
  std::string_view name() const override { return "matmul"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Matmul, prim::GroupedMatmul>(graph) ? 1 : 0;
  }

  bool takes_sequel() const override { return true; }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    Kernel kernel = outline_product(*this, builder, group, true);
    if (auto coded = with_codes(kernel, 2 * kVectorHalves, builder, group, destinations))
      kernel = std::move(*coded);
    else
      fill_product(kernel, builder, group, destinations, builder.widest_lanes(destinations));
    if (kernel.norm()) kernel.watched_operands.push_back(kernel.operands[0]);
    return kernel;
  }

  void describe(const Kernel& kernel, Problem& problem) const override {
    problem.gathers = gather_weight(kernel);
    problem.epilogue = epilogue_length(kernel);
    problem.decodes_halves = decodes_halves(kernel);
    problem.normalizes = kernel.norm() != nullptr;
    if (kernel.sequel) problem.kept_bytes = kernel.sequel->element_bytes;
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
    const SequelText sequel = emit_sequel(kernel, tile, profile, memory);
    const std::string holes = glsl::filled_holes(sequel.product, tile, profile, memory,
                                                 matmul_operands(kernel, tile, memory));
    return sequel.text + holes + row_definitions(kernel, memory) +
           norm_functions(kernel, tile, memory) + matmul_text(kernel, tile);
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("matmul {} {}x{}x{}{}{}{}{}", tier_of(kernel, tile), tile.rows, tile.columns,
                       std::max(tile.depth, 4), path_of(tile), integers_of(kernel),
                       is_grouped(kernel) ? " grouped" : "", kernel.sequel ? " then rows" : "");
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
