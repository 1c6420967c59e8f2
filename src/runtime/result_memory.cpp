#include "runtime/result_memory.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/os/system.h"
#include "pumice/error.h"

namespace pumice {
namespace {

Bytes importable(size_t bytes) {
  using vulkan::kImportAlignment;
  return Bytes::allocate(round_up(static_cast<int64_t>(bytes), int64_t{kImportAlignment}),
                         kImportAlignment);
}

}  // namespace

ResultMemory::Loan ResultMemory::take(size_t bytes, const vulkan::Device* importer) {
  constexpr size_t kLargestSpare = 1 << 24;
  constexpr int kUsesBeforeImport = 8;
  // After a fork, an older Linux may give the host other pages than those that the device holds.
  if (const int count = os::fork_count(); std::exchange(fork_count_, count) != count) {
    for (Block& each : blocks_) each.imported.reset(), each.uses = 0;
  }
  // Both at once, so that the calls after the first ask nothing of the driver.
  if (importer && !blocks_[0].bytes.owner) {
    for (Block& each : std::span(blocks_).first(bytes <= kLargestSpare ? 2 : 1)) {
      each.bytes = importable(bytes);
      import(each, importer);
    }
  }
  // No lock, since a result may be freed on any thread, and in a fork.
  auto block = std::ranges::find_if(blocks_, [&](const Block& each) {
    const size_t size = each.bytes.data.size();
    return each.bytes.owner.use_count() == 1 && bytes <= size && size <= 4 * bytes;
  });
  if (block == blocks_.end()) {
    (--block)->imported.reset();
    *block = {};  // first, so that both never exist at once
    block->bytes = importable(bytes);
  }
  if (++block->uses == kUsesBeforeImport) import(*block, importer);
  std::iter_swap(block, blocks_.begin());
  return {blocks_[0].bytes, blocks_[0].imported.get()};
}

void ResultMemory::import(Block& block, const vulkan::Device* importer) try {
  if (importer && !block.imported && !was_refused_)
    block.imported = std::make_unique<vulkan::Memory>(*importer, block.bytes.data);
} catch (const DeviceError&) {
  was_refused_ = true;  // Systems limit the memory that is pinned.
}

}  // namespace pumice
