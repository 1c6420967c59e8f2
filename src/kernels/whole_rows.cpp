#include "kernels/whole_rows.h"

#include "kernels/glsl/holes.h"
#include "kernels/threads.h"

namespace pumice::templates {

Kernel WholeRows::build(const KernelBuilder& builder, const Group& group,
                        const Destinations& destinations) const {
  const Node& anchor = builder.graph[group.anchor];
  const Shape leading = part(anchor.type.shape, 0, anchor.type.rank() - 1);
  Kernel kernel{.kind = this,
                .root = group.root,
                .features = builder.features,
                .rows = product(leading),
                .columns = anchor.type.shape.back(),
                .primitive = anchor.primitive};
  kernel.flops = kernel.rows * kernel.columns;
  Inliner inliner = builder.inliner(group, kernel);
  Coordinates at = unflatten(Expr::index(index_id::kRow, kernel.rows), leading);
  at.push_back(Expr::index(index_id::kColumn, kernel.columns));
  kernel.operands.push_back(inliner.value(anchor.inputs[0], at));
  if (works_in_place()) {
    kernel.operands.push_back(
        inliner.load(destinations[0].buffer, pumice::at(destinations[0].position, at)));
  }
  builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
  return kernel;
}

std::vector<Tile> WholeRows::tiles(const Problem& problem, const DeviceProfile& profile) const {
  const int threads =
      most_threads(profile, std::clamp(power_of_two_above(problem.columns), 32, 512));
  return {{.threads = threads, .columns = threads}};
}

std::string WholeRows::row_holes(const Kernel& kernel, const Tile& tile,
                                 const DeviceProfile& profile, glsl::Memory& memory) {
  return glsl::filled_holes(kernel, tile, profile, memory,
                            glsl::operand_functions(kernel, memory, kernel.operands.size())) +
         glsl::define("ELEMENT", glsl::type_name(kernel.scalars[kernel.operands[0]].dtype));
}

}  // namespace pumice::templates
