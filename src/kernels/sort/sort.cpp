// Sorts spans that fit a workgroup's shared memory.
#include <bit>

#include "embedded_glsl.h"
#include "kernels/along_rows.h"
#include "kernels/glsl/holes.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

class SortTemplate final : public AlongRows {
  std::string_view name() const override { return "sort"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    if (!group.is_anchored_by<prim::Sort>(graph)) return 0;
    const Node& node = graph[group.anchor];
    const int64_t length = graph[node.inputs[0]].type.shape.back().max();
    return std::min(node.as<prim::Sort>()->span, length) <= prim::Sort::kShortSpan ? 1 : 0;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    const int pairs = power_of_two_above(std::min(problem.depth, prim::Sort::kShortSpan) / 2);
    return {{.threads = most_threads(profile, std::max(pairs, 128))}};
  }

  double passes(const Kernel& kernel, const Sizes& /*sizes*/) const override {
    const double runs = std::countr_zero(static_cast<unsigned>(width_of(kernel)));
    return 1 + runs * (runs + 1) / 2;
  }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.rows * spans_in_row(kernel), spans_at_once(kernel, tile));
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    return row_holes(kernel, tile, profile, memory) + sort_holes(sort_of(kernel)) +
           glsl::define("WIDTH", width_of(kernel)) +
           glsl::define("SPANS_AT_ONCE", spans_at_once(kernel, tile)) +
           glsl::define_extent(kernel, memory, "SPANS_IN_ROW", spans_in_row(kernel)) +
           embedded::sort;
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each pair of keys";
  }

  static const prim::Sort& sort_of(const Kernel& kernel) {
    return std::get<prim::Sort>(kernel.primitive);
  }
  // By the largest size, since a tile serves many.
  static int width_of(const Kernel& kernel) {
    return power_of_two_above(std::min(sort_of(kernel).span, kernel.depth.max()));
  }
  static int spans_at_once(const Kernel& kernel, const Tile& tile) {
    return std::max(2 * tile.threads / width_of(kernel), 1);
  }
  static Expr spans_in_row(const Kernel& kernel) {
    const int64_t span = sort_of(kernel).span;
    return span >= kernel.depth.max() ? 1 : ceil_div(kernel.depth, span);
  }
};

}  // namespace

const Template& sort_template() {
  static const SortTemplate instance;
  return instance;
}

}  // namespace pumice::templates
