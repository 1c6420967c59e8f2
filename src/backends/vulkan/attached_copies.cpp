#include "backends/vulkan/attached_copies.h"

#include <algorithm>

namespace pumice::vulkan {

AttachedCopies::Around AttachedCopies::find_or_record(const Arenas& arenas, const CommandList& plan,
                                                      int stage, const Attachments& attachments) {
  if (attachments.empty()) return {};
  decltype(Recorded::ends) ends;
  for (const auto& [id, span] : attachments)
    ends.emplace_back(id, span.memory->serial(), span.offset);
  auto own = std::ranges::find_if(
      recorded_, [&](const Recorded& each) { return each.stage == stage && each.ends == ends; });
  const bool is_known = own != recorded_.end();
  if (!is_known && recorded_.size() < 2 * plan.stages.size())
    recorded_.push_back({.commands = std::make_unique<Commands>(arenas.device())});
  recorded_.splice(recorded_.begin(), recorded_, is_known ? own : std::prev(recorded_.end()));
  own = recorded_.begin();
  if (is_known) return own->around;

  own->ends.clear();
  Commands& commands = *own->commands;
  commands.reset();
  const auto record = [&](const std::vector<Transfer>& transfers, bool is_upload) {
    VkCommandBuffer buffer = VK_NULL_HANDLE;
    for (const Transfer& transfer : transfers) {
      if (!attachments.contains(transfer.buffer)) continue;
      if (!buffer) buffer = commands.begin();
      const Range& range = plan.buffers[transfer.buffer];
      Span from = attachments.at(transfer.buffer);
      Span to{&arenas.memory_of(range), range.offset};
      if (!is_upload) std::swap(from, to);
      commands.copy(*from.memory, from.offset, *to.memory, to.offset, transfer.bytes);
    }
    return buffer;
  };
  own->around = {record(plan.stages[stage].uploads, true),
                 record(plan.stages[stage].downloads, false)};
  if (own->around.after) commands.barrier(kTransfer, kHost);
  commands.end();
  own->stage = stage;
  own->ends = std::move(ends);
  return own->around;
}

void AttachedCopies::forget() {
  for (Recorded& each : recorded_) each.ends.clear();
}

}  // namespace pumice::vulkan
