#pragma once

#include <list>
#include <map>

#include "backends/vulkan/arenas.h"

namespace pumice::vulkan {

/// For each attached buffer, the memory that it is copied from or to in one run.
using Attachments = std::map<BufferId, Span>;

/// The commands that copy a stage's attachments. Callers mostly take turns with two sets of memory,
/// so the latest are kept.
class AttachedCopies {
 public:
  /// Either is null if it would copy nothing.
  struct Around {
    VkCommandBuffer before = VK_NULL_HANDLE;
    VkCommandBuffer after = VK_NULL_HANDLE;
  };
  /// They last until the next call.
  Around find_or_record(const Arenas& arenas, const CommandList& plan, int stage,
                        const Attachments& attachments);
  /// For use with another plan.
  void forget();

 private:
  struct Recorded {
    /// The buffer, and the serial and offset of its memory.
    std::vector<std::tuple<BufferId, uint64_t, int64_t>> ends;
    int stage = 0;
    std::unique_ptr<Commands> commands;
    Around around;
  };
  std::list<Recorded> recorded_;  // latest first
};

}  // namespace pumice::vulkan
