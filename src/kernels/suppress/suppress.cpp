// Non-maximum suppression in one workgroup, from bits that say which boxes overlap.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/template.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

class SuppressTemplate final : public Template {
  std::string_view name() const override { return "suppress"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Suppress>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    const Node& anchor = builder.graph[group.anchor];
    const Shape& words = builder.graph[anchor.inputs[0]].type.shape;
    Kernel kernel{.kind = this,
                  .root = group.root,
                  .features = builder.features,
                  .columns = words[1],
                  .depth = words[0],
                  .primitive = anchor.primitive,
                  .flops = product(words)};
    Inliner inliner = builder.inliner(group, kernel);
    const Coordinates at{Expr::index(index_id::kColumn, kernel.columns)};
    kernel.operands = {
        inliner.value(anchor.inputs[0], {Expr::index(index_id::kRow, words[0]), at[0]})};
    builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
    builder.buffers.push_back({{DType::Int32, {words[0]}}, Arena::Activations, kNoNode});
    kernel.scratch.push_back(static_cast<BufferId>(builder.buffers.size()) - 1);
    return kernel;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    return {{.threads =
                 most_threads(profile, std::clamp(power_of_two_above(problem.columns), 64, 512))}};
  }

  Expr grid(const Kernel& /*kernel*/, const Tile& /*tile*/) const override { return 1; }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return glsl::filled_holes(kernel, tile, profile, memory,
                              glsl::operand_functions(kernel, memory, 1)) +
           glsl::define("KEPT(at)", memory.item(kernel.scratch[0], sizeof(int32_t), "at")) +
           embedded::suppress;
  }

  std::string variant(const Kernel& /*kernel*/, const Tile& tile) const override {
    return fmt::format("suppress {}", tile.threads);
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each box of a step";
  }
};

}  // namespace

const Template& suppress_template() {
  static const SuppressTemplate instance;
  return instance;
}

}  // namespace pumice::templates
