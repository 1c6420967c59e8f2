// The two kernels of a radix sort's pass, each with a workgroup for every span of keys.
#include "embedded_glsl.h"
#include "kernels/along_rows.h"
#include "kernels/glsl/holes.h"

namespace pumice::templates {
namespace {

class RadixTemplate final : public AlongRows {
  std::string_view name() const override { return "radix"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Radix>(graph) ? 1 : 0;
  }

  std::vector<Tile> tiles(const Problem& /*problem*/,
                          const DeviceProfile& /*profile*/) const override {
    return {{.threads = 128}};
  }

  // An item that is moved has a part of a cache line to itself.
  double passes(const Kernel& /*kernel*/, const Sizes& /*sizes*/) const override { return 4; }

  Expr grid(const Kernel& kernel, const Tile& /*tile*/) const override {
    return kernel.rows * ceil_div(kernel.depth, prim::Radix::kSpan);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    using glsl::define;
    const auto& radix = std::get<prim::Radix>(kernel.primitive);
    return row_holes(kernel, tile, profile, memory) + define("DESCENDING", radix.descending) +
           define("SHIFT", 8 * radix.byte) + define("DIGITS", prim::Radix::kDigits) +
           define("SPAN", prim::Radix::kSpan) + define("MOVES", static_cast<int>(moves(kernel))) +
           define("AT_ONCE", profile.tuning.slow_compiler ? 2 : 8) + embedded::radix;
  }

  std::string variant(const Kernel& kernel, const Tile& /*tile*/) const override {
    return moves(kernel) ? "radix moving" : "radix counting";
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a workgroup for each span of keys";
  }

  static bool moves(const Kernel& kernel) { return kernel.operands.size() == 2; }
};

}  // namespace

const Template& radix_template() {
  static const RadixTemplate instance;
  return instance;
}

}  // namespace pumice::templates
