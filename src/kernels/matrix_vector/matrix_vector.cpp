// With few rows, a product's time goes to reading its weights. What counts is that every core has
// many loads in flight, and a norm before it is cheaper to repeat than to give a kernel.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/matrix_vector/tiles.h"
#include "kernels/products/few_rows.h"
#include "kernels/products/weights.h"

namespace pumice::templates {
namespace {

std::string matrix_vector_functions(const Kernel& kernel, glsl::Memory& memory) {
  std::string text;
  std::string calls;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    if (kernel.scalars[id].kind != Scalar::Kind::Reduce) continue;
    text += fmt::format("float statistic_{};\n", id) +
            glsl::lanes_function(kernel, memory, fmt::format("terms_{}", id),
                                 kernel.scalars[id].inputs[0]);
    calls += fmt::format(" X({})", id);
  }
  return text + glsl::define("FOR_STATISTICS(X)", calls) +
         glsl::lanes_function(kernel, memory, "lanes_0", kernel.operands[0], "Row") +
         weight_functions(kernel, memory);
}

class MatrixVectorTemplate final : public Template {
  std::string_view name() const override { return "matrix-vector"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    if (!group.is_anchored_by<prim::Matmul, prim::GroupedMatmul>(graph)) return 0;
    const Node& anchor = graph[group.anchor];
    const Expr& rows = anchor.type.shape.end()[-2];
    // The kernels of a call are chosen before it measures anything.
    if (!anchor.measures.empty() && rows.max() > kFewRows) return 0;
    // So few rows seldom share a matrix, and each reads its own.
    if (anchor.is<prim::GroupedMatmul>())
      return less(rows, max(graph[anchor.inputs[2]].type.size() / 2, kFewRows) + 1);
    return is_weight(graph, anchor.inputs[1]) ? less(rows, kFewRows + 1) : 0;
  }

  void describe(const Kernel& kernel, Problem& problem) const override {
    problem.operand_lanes = kernel.weight_lanes;
    if (is_grouped(kernel)) problem.batch = std::exchange(problem.rows, 1);
  }

  bool absorbs_norms() const override { return true; }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    if (std::optional<Kernel> coded = build_coded(builder, group, destinations)) return *coded;
    Kernel kernel = outline_product(*this, builder, group, false);
    kernel.operand_lanes = std::max(kernel.operand_lanes, kVectorHalves);
    // Low-bit weights are small, so it takes more of them to be worth a load.
    const Graph& graph = builder.graph;
    const Node& weights = graph[graph.base_of(graph[group.anchor].inputs[1])];
    if (weights.is<prim::Decode>() && weights.computes())
      kernel.operand_lanes =
          std::max(lanes_dividing(kernel.depth, kVectorBytes), kernel.operand_lanes);
    kernel.weight_lanes = kernel.operand_lanes;
    fill_product(kernel, builder, group, destinations, builder.widest_lanes(destinations));
    return kernel;
  }

  // On the matrix units, if the weights are low-bit and the row may be rounded to halves.
  std::optional<Kernel> build_coded(const KernelBuilder& builder, const Group& group,
                                    const Destinations& destinations) const {
    const Kernel outline = outline_product(*this, builder, group, true);
    if (!outline.depth.is_constant() ||
        coded_row_bytes(outline.depth.offset()) > builder.shared_memory_bytes)
      return std::nullopt;
    for (const int block : {4 * kVectorHalves, 2 * kVectorHalves}) {
      if (auto kernel = with_codes(outline, block, builder, group, destinations)) return kernel;
    }
    return std::nullopt;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    return matrix_vector_tiles(Product(problem, profile), profile);
  }

  Footprint footprint(const Problem& problem, const Tile& tile,
                      const DeviceProfile& /*profile*/) const override {
    return {matrix_vector_registers(problem, tile), 8.0 / 9};
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return product_grid(kernel, tile);
  }

  bool uses_subgroups(const Kernel& kernel, const Tile& /*tile*/,
                      const DeviceProfile& /*profile*/) const override {
    return kernel.features.subgroups;
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return glsl::filled_holes(kernel, tile, profile, memory,
                              matrix_vector_functions(kernel, memory)) +
           row_definitions(kernel, memory) + embedded::sums + embedded::matrix_vector +
           (tile.in_fragments ? glsl::define("WATCHES_ROW", std::ssize(kernel.watched_operands)) +
                                    embedded::fragments + embedded::vector_codes
                              : embedded::vector_threads);
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("matmul vector {}x{}{}{}{}", tile.columns, tile.depth_units,
                       tile.in_fragments ? " in registers" : "", integers_of(kernel),
                       is_grouped(kernel) ? " grouped" : "");
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& profile) const override {
    return fmt::format("enough loads in flight for {} cores", profile.cores);
  }
};

}  // namespace

const Template& matrix_vector_template() {
  static const MatrixVectorTemplate instance;
  return instance;
}

}  // namespace pumice::templates
