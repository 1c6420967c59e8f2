#include "kernels/building/builder.h"

#include <algorithm>

namespace pumice {

int lanes_dividing(const Expr& extent, int most) {
  while (most > 1 && !exact_quotient(extent, most)) most /= 2;
  return most;
}

Expr with_lanes(int id, const Expr& extent, int lanes) {
  return Expr::index(id, ceil_div(extent, lanes)) * lanes + Expr::index(index_id::kLane, lanes);
}

int KernelBuilder::widest_lanes(const Destinations& destinations, const Kernel& probe) const {
  const auto scatters = [](const Destination& to) { return to.scatter != kNoNode; };
  if (std::ranges::any_of(destinations, scatters)) return kScatterLanes;
  std::vector<BufferId> touched = probe.reads();
  for (const Destination& to : destinations) touched.push_back(to.buffer);
  const auto is_narrow = [&](BufferId id) { return size_of(buffers[id].type.dtype) < 4; };
  const auto is_long_sum = [](const Scalar& s) {
    return s.kind == Scalar::Kind::Reduce && s.dtype == DType::Int64;
  };
  return std::ranges::any_of(touched, is_narrow) && std::ranges::none_of(probe.scalars, is_long_sum)
             ? 8
             : 4;
}

void KernelBuilder::add_stores(Kernel& kernel, Inliner& inliner, ScalarId value,
                               const Destinations& destinations,
                               const Coordinates& coordinates) const {
  for (const Destination& to : destinations) {
    if (to.scatter != kNoNode) {
      kernel.stores.push_back(inliner.scatter_from_root(to.scatter, to.buffer, coordinates));
      continue;
    }
    const Coordinates position = at(to.position, coordinates);
    kernel.stores.push_back(
        {to.buffer, buffers[to.buffer].type.offset(position),
         to.byproduct == kNoNode ? value : inliner.value(to.byproduct, position)});
  }
}

}  // namespace pumice
