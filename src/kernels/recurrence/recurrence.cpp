// All the steps of a small recurrent layer, with a workgroup for each sequence.
#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/products/product.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

constexpr int kGates = prim::Recurrence::kGates;
constexpr int kOtherRegisters = 56;

class RecurrenceTemplate final : public Template {
  std::string_view name() const override { return "recurrence"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Recurrence>(graph) ? 1 : 0;
  }

  Kernel build(const KernelBuilder& builder, const Group& group,
               const Destinations& destinations) const override {
    Kernel kernel = outline_product(*this, builder, group, false);
    const Expr units = kernel.depth = kernel.columns;
    const Expr steps = kernel.rows - 1;
    kernel.flops = 2 * kGates * kernel.batch * steps * units * units;
    Inliner inliner = builder.inliner(group, kernel);
    const std::vector<NodeId>& inputs = builder.graph[group.anchor].inputs;
    const auto row = [](const Expr& extent) { return Expr::index(index_id::kRow, extent); };
    const Expr batch = Expr::index(index_id::kBatch, kernel.batch);
    const Expr unit = Expr::index(index_id::kColumn, units);
    const Expr gate = with_lanes(index_id::kColumn, kGates * units, kGates);
    kernel.operands = {inliner.value(inputs[0], {batch, row(steps), gate}),
                       inliner.value(inputs[1], {row(units), gate}),
                       inliner.value(inputs[2], {gate}),
                       inliner.value(inputs[3], {batch, row(2), unit})};
    const Coordinates at{batch, row(kernel.rows), unit};
    builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
    return kernel;
  }

  // `depth_units` threads share each unit's weights, and each keeps `prefetch` rows of those.
  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    constexpr int kFewestRows = 8;
    constexpr int kSubgroup = 32;
    const auto units = static_cast<int>(problem.columns);
    std::vector<Tile> tiles;
    for (int parts =
             std::min<int>(most_threads(profile, 512) / units, ceil_div(units, kFewestRows));
         parts > 0; parts /= 2) {
      const auto threads = static_cast<int>(round_up(parts * units, kSubgroup));
      const int room = (most_registers(profile.core, threads) - kOtherRegisters) / kGates;
      const int most =
          std::clamp<int>(profile.tuning.slow_compiler ? 2 : room, 1, ceil_div(units, parts));
      for (int kept = most; kept > 0; kept /= 4)
        tiles.push_back({.threads = threads, .depth_units = parts, .prefetch = kept});
    }
    return tiles;
  }

  Footprint footprint(const Problem& /*problem*/, const Tile& tile,
                      const DeviceProfile& /*profile*/) const override {
    return {real(kOtherRegisters + kGates * tile.prefetch)};
  }

  Expr grid(const Kernel& kernel, const Tile& /*tile*/) const override { return kernel.batch; }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    const std::string operands =
        glsl::operand_functions(kernel, memory, 3) +
        glsl::element_function(kernel, memory, "load_initial", kernel.operands[3]);
    return glsl::filled_holes(kernel, tile, profile, memory, operands) +
           glsl::define(
               "next_output",
               fmt::format("{}_cell", name_of(std::get<prim::Recurrence>(kernel.primitive).cell))) +
           embedded::recurrence;
  }

  std::string variant(const Kernel& /*kernel*/, const Tile& tile) const override {
    return fmt::format("recurrence {}x{}", tile.depth_units, tile.prefetch);
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "as many weights in registers as fit";
  }
};

}  // namespace

const Template& recurrence_template() {
  static const RecurrenceTemplate instance;
  return instance;
}

}  // namespace pumice::templates
