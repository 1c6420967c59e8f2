// How a recording takes back what its kernels wrote to the state.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "backends/vulkan/executor.h"

namespace pumice::vulkan {

void Recording::copy_saved_states(const Commands& commands, const Stage& stage, bool back) const {
  std::vector<Range> ranges;
  for (const BufferId id : stage.saved_states) ranges.push_back(plan_.buffers[id]);
  std::ranges::sort(ranges, {}, &Range::offset);
  for (auto next = ranges.begin(); next != ranges.end();) {
    // Neighbours go in one command, as the counters of a decoder's layers do.
    const int64_t begin = next->offset;
    int64_t end = begin;
    for (; next != ranges.end() && next->offset == end; ++next) end += next->bytes;
    const Memory& state = arenas_.memory_of({Arena::State});
    const Memory& saved = arenas_.saved_states();
    commands.copy(back ? saved : state, begin, back ? state : saved, begin,
                  std::min(end, saved.bytes()) - begin);
  }
}

void Recording::undo(const Commands& commands, const UndoLog& log) const {
  std::vector<int32_t> positions(schedule_.buffers[log.positions].type.size().evaluate(sizes_));
  Range stored = plan_.buffers[log.positions];
  stored.bytes = std::ssize(positions) * int64_t{sizeof(int32_t)};
  arenas_.download(stored, reinterpret_cast<std::byte*>(positions.data()));

  // A position that was written twice is put back once.
  std::vector<int64_t> entries(positions.size());
  std::iota(entries.begin(), entries.end(), 0);
  const auto position_of = [&](int64_t entry) { return int64_t{positions[entry]}; };
  std::ranges::stable_sort(entries, {}, position_of);
  entries.erase(std::ranges::unique(entries, {}, position_of).begin(), entries.end());

  const TensorType& type = schedule_.buffers[log.state].type;
  if (position_of(entries.front()) < 0 || position_of(entries.back()) >= type.size().offset())
    fail<DeviceError>("the device logged a position outside the state");
  const auto width = static_cast<int64_t>(size_of(type.dtype));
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
  if (finished == 0 || schedule_.state_bytes == 0) return;
  Commands commands(arenas_.device());
  commands.begin();
  // From the last write to the first, so that the oldest values win.
  for (int index = static_cast<int>(schedule_.stages.size()) - 1; index >= 0; --index) {
    if (first_submission_[index] >= finished) continue;
    const Stage& stage = schedule_.stages[index];
    for (const UndoLog& log : std::views::reverse(stage.undo_logs)) {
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
