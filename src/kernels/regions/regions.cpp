// Pooling over regions whose sizes are data, so that each takes only as long as it is large.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/template.h"

namespace pumice::templates {
namespace {

class RegionsTemplate final : public Template {
  std::string_view name() const override { return "regions"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Regions>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    constexpr int64_t kUsualFlops = 32;  // of four samples
    const Node& anchor = builder.graph[group.anchor];
    const Shape& pictures = builder.graph[anchor.inputs[0]].type.shape;
    const Shape& result = anchor.type.shape;
    // Its last three extents are the height and width of a picture, and the bins in a row.
    Kernel kernel{.kind = this,
                  .root = group.root,
                  .features = builder.features,
                  .batch = result[0],
                  .rows = result[1] * result[2],
                  .columns = result[3],
                  .depth = pictures[1],
                  .keys = pictures[2],
                  .shares = result[2],
                  .primitive = anchor.primitive,
                  .flops = product(result) * kUsualFlops};
    const auto place_in = [](const Shape& shape) {
      const Shape inner = part(shape, 1, static_cast<int>(shape.size()) - 1);
      return joined(Coordinates{Expr::index(index_id::kBatch, shape[0])},
                    unflatten(Expr::index(index_id::kRow, product(inner)), inner),
                    Coordinates{Expr::index(index_id::kColumn, shape.back())});
    };
    Inliner inliner = builder.inliner(group, kernel);
    for (const NodeId input : anchor.inputs)
      kernel.operands.push_back(inliner.value(input, place_in(builder.graph[input].type.shape)));
    const Coordinates at = place_in(result);
    builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
    return kernel;
  }

  std::vector<Tile> tiles(const Problem& /*problem*/,
                          const DeviceProfile& /*profile*/) const override {
    return {Tile{}};
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.batch * kernel.rows * kernel.columns, tile.threads);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    using Kind = prim::Regions::Kind;
    const auto& how = std::get<prim::Regions>(kernel.primitive);
    return glsl::filled_holes(kernel, tile, profile, memory,
                              glsl::operand_functions(kernel, memory, kernel.operands.size())) +
           glsl::define_extent(kernel, memory, "REGIONS", kernel.batch) +
           glsl::define_extent(kernel, memory, "HEIGHT", kernel.depth) +
           glsl::define_extent(kernel, memory, "WIDTH", kernel.keys) +
           glsl::define_extent(kernel, memory, "BINS_IN_ROW", kernel.shares) +
           glsl::define("SAMPLES", how.kind == Kind::Samples) +
           glsl::define("TAKES_MAX", how.kind == Kind::Max) +
           glsl::define("BY_POSITION", how.is_by_position) + embedded::regions;
  }

  std::string variant(const Kernel& /*kernel*/, const Tile& /*tile*/) const override {
    return "regions";
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each channel of a bin";
  }
};

}  // namespace

const Template& regions_template() {
  static const RegionsTemplate instance;
  return instance;
}

}  // namespace pumice::templates
