// Sorts spans of any length, quickly if they are a few sorted runs.
#include <cmath>

#include "embedded_glsl.h"
#include "kernels/along_rows.h"
#include "kernels/glsl/holes.h"

namespace pumice::templates {
namespace {

class MergeTemplate final : public AlongRows {
  std::string_view name() const override { return "merge"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Sort>(graph) ? 1 : 0;
  }

  double passes(const Kernel& kernel, const Sizes& sizes) const override {
    const auto& sort = std::get<prim::Sort>(kernel.primitive);
    const auto span = static_cast<double>(std::min(sort.span, kernel.depth.evaluate(sizes)));
    const auto run = static_cast<double>(sort.sorted_run);
    return std::ceil(span / run) * (1 + std::log2(run));
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.rows * kernel.depth, tile.threads);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    const auto& sort = std::get<prim::Sort>(kernel.primitive);
    return row_holes(kernel, tile, profile, memory) + sort_holes(sort) +
           glsl::define("SORTED_RUN", sort.sorted_run) + embedded::merge;
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each key";
  }
};

}  // namespace

const Template& merge_template() {
  static const MergeTemplate instance;
  return instance;
}

}  // namespace pumice::templates
