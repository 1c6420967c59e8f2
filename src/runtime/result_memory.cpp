#include "runtime/result_memory.h"

#include <algorithm>

namespace pumice {

Bytes ResultMemory::take(size_t bytes) {
  // No lock, since a result may be freed on any thread, and in a fork.
  auto block = std::ranges::find_if(blocks_, [&](const Bytes& each) {
    return each.owner.use_count() == 1 && bytes <= each.data.size() &&
           each.data.size() <= 4 * bytes;
  });
  if (block == blocks_.end()) {
    *--block = {};  // first, so that both never exist at once
    *block = Bytes::allocate(bytes);
  }
  std::swap(*block, blocks_[0]);
  return blocks_[0];
}

}  // namespace pumice
