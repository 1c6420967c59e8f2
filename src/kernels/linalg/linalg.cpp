// LU, Cholesky and substitution, for matrices that one workgroup can do each.
#include <bit>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/products/product.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

constexpr int64_t kSharedElements =
    2560;  // which fit any device, beside the candidates for a pivot
constexpr int64_t kMostSteps = int64_t{514} * 512 * 512;

class LinalgTemplate final : public Template {
  std::string_view name() const override { return "linalg"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Linalg>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    Kernel kernel = outline_product(*this, builder, group, false);
    kernel.operand_lanes = 1;
    kernel.is_short_enough = less(kernel.rows * kernel.columns * kernel.depth, kMostSteps + 1);
    const Node& anchor = builder.graph[group.anchor];
    const Coordinates batch = unflatten(Expr::index(index_id::kBatch, kernel.batch),
                                        part(anchor.type.shape, 0, anchor.type.rank() - 2));
    const auto place_in = [&](const Shape& shape) {
      return joined(batch, Coordinates{Expr::index(index_id::kRow, shape.end()[-2]),
                                       Expr::index(index_id::kColumn, shape.back())});
    };
    Inliner inliner = builder.inliner(group, kernel);
    for (const NodeId input : anchor.inputs)
      kernel.operands.push_back(inliner.value(input, place_in(builder.graph[input].type.shape)));
    const Coordinates at = place_in(anchor.type.shape);
    builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
    if (most_elements(kernel) > kSharedElements) {
      builder.buffers.push_back({anchor.type, Arena::Activations, kNoNode});
      kernel.scratch.push_back(static_cast<BufferId>(builder.buffers.size()) - 1);
    }
    return kernel;
  }

  // `columns` threads share each matrix.
  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    constexpr int kElementsForEach = 4;
    const int team = most_threads(
        profile,
        std::min(power_of_two_above(problem.rows * problem.columns / kElementsForEach), 1024));
    return {{.threads = std::max(team, 64), .columns = team}};
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.batch, teams_of(kernel, tile));
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    using glsl::define;
    const size_t count = kernel.operands.size();
    std::string text = glsl::filled_holes(kernel, tile, profile, memory,
                                          glsl::operand_functions(kernel, memory, count)) +
                       glsl::define_extent(kernel, memory, "BATCH", kernel.batch) +
                       define("TEAMS", teams_of(kernel, tile)) + define("HAS_VECTOR", count - 1) +
                       define("IN_SHARED", static_cast<int>(kernel.scratch.empty())) +
                       define("solve", kind_name(kernel));
    text += kernel.scratch.empty()
                ? define("MOST_ELEMENTS", most_elements(kernel))
                : define("SCRATCH(at)", memory.item(kernel.scratch[0], sizeof(float), "at"));
    return text + embedded::linalg;
  }

  std::string variant(const Kernel& kernel, const Tile& tile) const override {
    return fmt::format("{} {}x{}", kind_name(kernel), teams_of(kernel, tile),
                       tile.threads / teams_of(kernel, tile));
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for every few elements of a matrix";
  }

  static std::string_view kind_name(const Kernel& kernel) {
    return name_of(std::get<prim::Linalg>(kernel.primitive).kind);
  }
  // By the largest size, since a tile serves many.
  static int64_t most_elements(const Kernel& kernel) {
    return (kernel.rows * kernel.columns).max();
  }
  static int teams_of(const Kernel& kernel, const Tile& tile) {
    const auto fitting = std::bit_floor<uint64_t>(kSharedElements / most_elements(kernel));
    return std::clamp(static_cast<int>(fitting), 1, tile.threads / tile.columns);
  }
};

}  // namespace

const Template& linalg_template() {
  static const LinalgTemplate instance;
  return instance;
}

}  // namespace pumice::templates
