#include "kernels/kernel.h"

#include <algorithm>

namespace pumice {
namespace {

std::vector<BufferId> distinct(std::vector<BufferId> ids) {
  std::ranges::sort(ids);
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
}

}  // namespace

const prim::Matmul::Norm* Kernel::norm() const {
  const auto* product = std::get_if<prim::Matmul>(&primitive);
  return product && product->norm ? &*product->norm : nullptr;
}

const DecodedWeight* Kernel::find_decoded(ScalarId DecodedWeight::* role, ScalarId id) const {
  const auto found = std::ranges::find(decoded_weights, id, role);
  return found == decoded_weights.end() ? nullptr : &*found;
}

std::vector<BufferId> Kernel::reads() const {
  std::vector<BufferId> ids = scratch;
  for (const Scalar& scalar : scalars) {
    if (scalar.kind == Scalar::Kind::Load && !keeps_in_shared_memory(scalar.buffer))
      ids.push_back(scalar.buffer);
  }
  return distinct(ids);
}

std::vector<BufferId> Kernel::writes() const {
  std::vector<BufferId> ids = scratch;
  for (const Store& store : stores) {
    if (!keeps_in_shared_memory(store.buffer)) ids.push_back(store.buffer);
  }
  if (fault_buffer) ids.push_back(*fault_buffer);
  return distinct(ids);
}

int Kernel::push_constant_bytes(const Reach& reach) const {
  // One word is for the number of the first workgroup.
  return 4 * static_cast<int>(1 + pushed_offsets.size() + pushed_symbols.size()) +
         kAddressBytes * static_cast<int>(reach.addressed.size());
}

}  // namespace pumice
