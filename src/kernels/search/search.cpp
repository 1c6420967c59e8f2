#include <cmath>

#include "embedded_glsl.h"
#include "kernels/along_rows.h"
#include "kernels/glsl/holes.h"

namespace pumice::templates {
namespace {

class SearchTemplate final : public AlongRows {
  std::string_view name() const override { return "search"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Search>(graph) ? 1 : 0;
  }

  double passes(const Kernel& kernel, const Sizes& sizes) const override {
    return std::log2(2 + static_cast<double>(kernel.depth.evaluate(sizes)));
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.rows * kernel.columns, tile.threads);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return row_holes(kernel, tile, profile, memory) +
           glsl::define("RIGHT", std::get<prim::Search>(kernel.primitive).right) + embedded::search;
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each value";
  }
};

}  // namespace

const Template& search_template() {
  static const SearchTemplate instance;
  return instance;
}

}  // namespace pumice::templates
