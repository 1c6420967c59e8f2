#include <bit>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/whole_rows.h"

namespace pumice::templates {
namespace {

class SortTemplate final : public WholeRows {
  std::string_view name() const override { return "sort"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Sort>(graph) ? 1 : 0;
  }

  bool works_in_place() const override { return true; }

  // Each round reads two positions and their keys for every exchange.
  double passes(const Kernel& kernel, const Sizes& sizes) const override {
    const double runs = std::bit_width(static_cast<uint64_t>(kernel.columns.evaluate(sizes)));
    return runs * (runs + 1);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return row_holes(kernel, tile, profile, memory) +
           glsl::define("DESCENDING", std::get<prim::Sort>(kernel.primitive).descending) +
           embedded::sort;
  }
};

}  // namespace

const Template& sort_template() {
  static const SortTemplate instance;
  return instance;
}

}  // namespace pumice::templates
