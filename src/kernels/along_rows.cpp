#include "kernels/along_rows.h"

#include <algorithm>
#include <limits>

#include "embedded_glsl.h"
#include "kernels/glsl/holes.h"

namespace pumice::templates {

Kernel AlongRows::build(const KernelBuilder& builder, const Group& group,
                        const Destinations& destinations) const {
  const Graph& graph = builder.graph;
  const Node& anchor = graph[group.anchor];
  const Shape leading = part(anchor.type.shape, 0, anchor.type.rank() - 1);
  Kernel kernel{.kind = this,
                .root = group.root,
                .features = builder.features,
                .rows = product(leading),
                .columns = anchor.type.shape.back(),
                .depth = graph[anchor.inputs[0]].type.shape.back(),
                .primitive = anchor.primitive};
  kernel.lanes = kernel.operand_lanes = lanes_dividing(kernel.columns, most_lanes());
  kernel.flops = kernel.rows * kernel.columns;
  const Coordinates row = unflatten(Expr::index(index_id::kRow, kernel.rows), leading);
  const auto place_in = [&](const Node& node) {
    return joined(row,
                  Coordinates{with_lanes(index_id::kColumn, node.type.shape.back(), kernel.lanes)});
  };
  Inliner inliner = builder.inliner(group, kernel);
  for (const NodeId input : anchor.inputs)
    kernel.operands.push_back(inliner.value(input, place_in(graph[input])));
  inliner.result_number = [](const Coordinates& own) {
    return own.back().with_index(index_id::kColumn, 0);
  };
  const Coordinates at = place_in(anchor);
  builder.add_stores(kernel, inliner, inliner.root(at), destinations, at);
  return kernel;
}

std::string AlongRows::row_holes(const Kernel& kernel, const Tile& tile,
                                 const DeviceProfile& profile, glsl::Memory& memory) const {
  const std::string operands =
      most_lanes() > 1 ? glsl::lanes_function(kernel, memory, "load_0", kernel.operands[0])
                       : glsl::operand_functions(kernel, memory, kernel.operands.size());
  return glsl::filled_holes(kernel, tile, profile, memory, operands) +
         glsl::define("ELEMENT", glsl::type_name(kernel.scalars[kernel.operands[0]].dtype));
}

std::string sort_holes(const prim::Sort& sort) {
  const int64_t span = std::min<int64_t>(sort.span, std::numeric_limits<int32_t>::max());
  return glsl::define("DESCENDING", sort.descending) + glsl::define("SPAN", span) +
         glsl::define("KEPT", std::min(sort.kept, span)) + embedded::ordering;
}

}  // namespace pumice::templates
