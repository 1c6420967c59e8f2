#include "kernels/building/half_range.h"

#include <algorithm>
#include <cmath>

namespace pumice {

bool is_in_half_range(const Kernel& kernel, ScalarId id, const std::vector<Buffer>& buffers) {
  using Kind = Scalar::Kind;
  constexpr double kLargestHalf = 65504;
  std::set<ScalarId> seen;
  for (std::vector<ScalarId> pending{id}; !pending.empty();) {
    const ScalarId next = pending.back();
    pending.pop_back();
    const Scalar& scalar = kernel.scalars[next];
    if (!seen.insert(next).second || scalar.dtype == DType::Bool) continue;
    const MapOp op = scalar.kind == Kind::Reduce ? step_of(scalar.reduction) : scalar.op;
    if (scalar.kind == Kind::Load) {
      if (buffers[scalar.buffer].type.dtype != DType::Float16) return false;
    } else if (scalar.kind == Kind::Literal) {
      const double value = as_double(scalar.literal);
      if (std::isfinite(value) && std::abs(value) > kLargestHalf) return false;
    } else if (scalar.kind == Kind::Select || op == MapOp::Min || op == MapOp::Max ||
               op == MapOp::Where) {
      pending.insert(pending.end(), scalar.inputs.begin(), scalar.inputs.end());
    } else {
      return false;
    }
  }
  return true;
}

void watch_stores(Kernel& kernel, const Graph& graph, const std::vector<Buffer>& buffers) {
  for (Store& store : kernel.stores) {
    const Buffer& buffer = buffers[store.buffer];
    store.is_watched = buffer.type.dtype == DType::Float16 && buffer.node != kNoNode &&
                       graph[buffer.node].type.dtype == DType::Float32 &&
                       !is_in_half_range(kernel, store.value, buffers);
  }
}

}  // namespace pumice
