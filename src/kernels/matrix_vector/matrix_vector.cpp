// With few rows, a product's time goes to reading its weights. What counts is that every core has
// many loads in flight, and a norm before it is cheaper to repeat than to give a kernel.
#include <cmath>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/products/few_rows.h"
#include "kernels/products/product.h"
#include "kernels/products/weights.h"

namespace pumice::templates {
namespace {

// Each step in flight has 16 bytes of each of eight columns.
double matrix_vector_registers(const Problem& p, const Tile& tile) {
  return 32 + p.operand_lanes + 40 * tile.prefetch;
}

std::vector<Tile> matrix_vector_tiles(const Product& p, const DeviceProfile& profile) {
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
         glsl::lanes_function(kernel, memory, "lanes_0", kernel.operands[0]) +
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
    if (is_grouped(kernel)) problem.batch = std::exchange(problem.rows, 1);
  }

  bool absorbs_norms() const override { return true; }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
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
           row_definitions(kernel, memory) + embedded::sums + embedded::matrix_vector;
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("matmul vector {}x{}{}{}", tile.columns, tile.depth_units,
                       integers_of(kernel), is_grouped(kernel) ? " grouped" : "");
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
