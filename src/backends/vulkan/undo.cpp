// How a recording takes back what its kernels wrote to the state.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "backends/vulkan/recording.h"
#include "base/fail.h"

namespace pumice::vulkan {

void Recording::copy_saved_states(const Commands& commands, const CommandStage& stage,
                                  bool back) const {
  std::vector<Range> ranges;
  for (const BufferId id : stage.saved_states) ranges.push_back(plan_.buffers[id]);
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.allocation, range.offset); });
  for (auto next = ranges.begin(); next != ranges.end();) {
    // Neighbours go in one command, as the counters of a decoder's layers do.
    const int allocation = next->allocation;
    const int64_t begin = next->offset;
    int64_t end = begin;
    for (; next != ranges.end() && next->allocation == allocation && next->offset == end; ++next)
      end += next->bytes;
    const Memory& state = arenas_.memory_of({Arena::State, allocation});
    const Memory& saved = arenas_.saved_states(allocation);
    commands.copy(back ? saved : state, begin, back ? state : saved, begin,
                  std::min(end, saved.bytes()) - begin);
  }
}

void Recording::undo(const Commands& commands, const CommandStage::Undo& log) const {
  if (log.entries == 0) return;
  std::vector<int32_t> positions(log.entries);
  const Range& stored = plan_.buffers[log.positions];
  download(arenas_.device(),
           {&arenas_.memory_of(stored), stored.offset, log.entries * int64_t{sizeof(int32_t)}},
           reinterpret_cast<std::byte*>(positions.data()));

  // A position that was written twice is put back once.
  std::vector<int64_t> entries(positions.size());
  std::iota(entries.begin(), entries.end(), 0);
  const auto position_of = [&](int64_t entry) { return int64_t{positions[entry]}; };
  std::ranges::stable_sort(entries, {}, position_of);
  entries.erase(std::ranges::unique(entries, {}, position_of).begin(), entries.end());

  if (position_of(entries.front()) < 0 || position_of(entries.back()) >= log.state_elements)
    fail<DeviceError>("the device logged a position outside the state");
  const int64_t width = log.element_bytes;
  const Range& values = plan_.buffers[log.values];
  const Range& state = plan_.buffers[log.state];
  for (auto next = entries.begin(); next != entries.end();) {
    const int64_t first = *next;
    int64_t count = 0;
    for (; next != entries.end() && *next == first + count &&
           position_of(*next) == position_of(first) + count;
         ++next)
      ++count;
    commands.copy(arenas_.memory_of(values), values.offset + first * width,
                  arenas_.memory_of(state), state.offset + position_of(first) * width,
                  count * width);
  }
}

void Recording::roll_back() {
  const int finished = finished_submissions_;
  const auto writes_state = [](const CommandStage& stage) {
    return !stage.saved_states.empty() || !stage.undos.empty();
  };
  // What a lost device held is gone anyway.
  if (finished == 0 || arenas_.device().is_lost() ||
      std::ranges::none_of(plan_.stages, writes_state))
    return;
  Commands commands(arenas_.device());
  commands.begin();
  // From the last write to the first, so that the oldest values win.
  for (int index = static_cast<int>(plan_.stages.size()) - 1; index >= 0; --index) {
    if (first_submission_[index] >= finished) continue;
    const CommandStage& stage = plan_.stages[index];
    for (const CommandStage::Undo& log : std::views::reverse(stage.undos)) {
      if (last_submission_[log.kernel] >= finished) continue;
      undo(commands, log);
      commands.barrier(kTransfer, kTransfer);
    }
    copy_saved_states(commands, stage, true);
    commands.barrier(kTransfer, kTransfer);
  }
  commands.end();
  commands.execute(0);
}

}  // namespace pumice::vulkan
