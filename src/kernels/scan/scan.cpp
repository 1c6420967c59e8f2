#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"
#include "kernels/whole_rows.h"

namespace pumice::templates {
namespace {

class ScanTemplate final : public WholeRows {
  std::string_view name() const override { return "scan"; }

  Expr accepts(const Graph& graph, const Group& group) const override {
    return group.is_anchored_by<prim::Scan>(graph) ? 1 : 0;
  }

  // Through shared memory, once for each doubling up to the widest workgroup.
  double passes(const Kernel& /*kernel*/, const Sizes& /*sizes*/) const override { return 9; }

  std::string emit(const Kernel& kernel, const Tile& tile, const DeviceProfile& profile,
                   glsl::Memory& memory) const override {
    const DType dtype = kernel.scalars[kernel.operands[0]].dtype;
    const ReduceOp op = std::get<prim::Scan>(kernel.primitive).op;
    return row_holes(kernel, tile, profile, memory) +
           glsl::define("IDENTITY", glsl::literal(identity_of(op, dtype), dtype)) +
           glsl::define("COMBINE(a, b)", glsl::apply(step_of(op), dtype, {"a", "b"})) +
           embedded::scan;
  }
};

}  // namespace

const Template& scan_template() {
  static const ScanTemplate instance;
  return instance;
}

}  // namespace pumice::templates
