#include "embedded_glsl.h"
#include "kernels/along_rows.h"
#include "kernels/glsl/holes.h"
#include "kernels/threads.h"

namespace pumice::templates {
namespace {

class ScanTemplate final : public AlongRows {
  std::string_view name() const override { return "scan"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Scan>(graph) ? 1 : 0;
  }

  int most_lanes() const override { return 4; }

  // It gathers if neighbours in memory belong to different rows.
  void describe(const Kernel& kernel, Problem& problem) const override {
    const auto is_across = [&](const Scalar& load) {
      const auto step = [&](int id) {
        return load.index.with_index(id, 1).hint() - load.index.hint();
      };
      return load.kind == Scalar::Kind::Load && step(index_id::kRow) == 1 &&
             std::abs(step(index_id::kColumn)) > kernel.lanes;
    };
    const auto operand = std::span(kernel.scalars).first(kernel.operands[0] + 1);
    problem.gathers = std::ranges::any_of(operand, is_across) ? 4 : 0;
  }

  std::vector<Tile> tiles(const Problem& problem, const DeviceProfile& profile) const override {
    constexpr int kThreadElements = 8;
    constexpr int kCoalescedThreads = 32;
    const int most = most_threads(profile, 256);
    const int across =
        problem.gathers == 0 ? 1 : std::min(power_of_two_above(problem.rows), kCoalescedThreads);
    const int columns =
        std::min(power_of_two_above(ceil_div(problem.columns, kThreadElements)), most / across);
    const int threads = std::max(columns * across, 128);
    return {{.threads = threads,
             .rows = threads / columns,
             .columns = columns,
             .depth = kThreadElements / problem.lanes,
             .row_units = across > 1 ? threads / columns : 1}};
  }

  // The threads' totals also go through shared memory.
  double passes(const Kernel& /*kernel*/, const Sizes& /*sizes*/) const override { return 2; }

  Expr grid(const Kernel& kernel, const Tile& tile) const override {
    return ceil_div(kernel.rows, tile.rows);
  }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    const DType dtype = kernel.scalars[kernel.operands[0]].dtype;
    const ReduceOp op = std::get<prim::Scan>(kernel.primitive).op;
    return row_holes(kernel, tile, profile, memory) +
           glsl::define("IDENTITY", glsl::literal(identity_of(op, dtype), dtype)) +
           glsl::define("COMBINE(a, b)", glsl::apply(step_of(op), dtype, {"a", "b"})) +
           embedded::scan;
  }

  std::string rule(const Kernel& /*kernel*/, const DeviceProfile& /*profile*/) const override {
    return "a thread for each 8 elements of a row, up to a workgroup";
  }
};

}  // namespace

const Template& scan_template() {
  static const ScanTemplate instance;
  return instance;
}

}  // namespace pumice::templates
