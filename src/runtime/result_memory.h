#pragma once

#include <array>

#include "backends/vulkan/device.h"
#include "base/bytes.h"

namespace pumice {

/// Host memory for one large result, which is used again once its owner has let go of it. Fresh
/// pages take several times as long to fault in as to fill.
class ResultMemory {
 public:
  /// Below this, the host copies a result in less time than it takes to look after its memory.
  static constexpr int64_t kLeastBytes = 1 << 17;

  struct Loan {
    Bytes bytes;
    /// The same memory, if the device can write to it. It lasts until the next `take`.
    const vulkan::Memory* imported = nullptr;
  };
  /// With an `importer`, the first memory is given to that too, and any later that is often used
  /// again. This takes as long as several copies, so a caller who keeps all results does not pay.
  Loan take(size_t bytes, const vulkan::Device* importer);

 private:
  struct Block {
    Bytes bytes;
    std::unique_ptr<vulkan::Memory> imported;
    int64_t uses = 0;
  };
  void import(Block& block, const vulkan::Device* importer);

  // A caller mostly holds one result until it has the next. Latest first.
  std::array<Block, 2> blocks_;
  int fork_count_ = 0;
  bool was_refused_ = false;
};

}  // namespace pumice
