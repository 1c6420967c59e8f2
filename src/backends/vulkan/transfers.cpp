#include "backends/vulkan/transfers.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/progress.h"

namespace pumice::vulkan {

// A batch at a time, so that the host never holds a second copy of all the weights.
void upload(Device& device, const std::vector<Span>& spans,
            const std::function<void(size_t, std::byte*)>& fill) {
  constexpr int64_t kBatchBytes = int64_t{16} << 20;
  constexpr int64_t kAlignment = 64;
  int64_t largest = 0;
  int64_t total = 0;
  for (const Span& span : spans) {
    largest = std::max(largest, span.bytes);
    total += round_up(span.bytes, kAlignment);
  }
  if (total == 0) return;
  Progress progress("loading weights", total);
  const Memory staging(device, std::max(largest, std::min(total, kBatchBytes)),
                       Memory::Place::Host);
  for (size_t next = 0; next < spans.size();) {
    Commands commands(device);
    commands.begin();
    for (int64_t used = 0; next < spans.size() && used + spans[next].bytes <= staging.bytes();
         ++next) {
      const auto& [memory, offset, bytes] = spans[next];
      fill(next, staging.data() + used);
      commands.copy(staging, used, *memory, offset, bytes);
      used += round_up(bytes, kAlignment);
      progress.advance(bytes);
    }
    commands.end();
    staging.flush();
    commands.execute(0);
  }
}

void download(Device& device, const Span& span, std::byte* out) {
  const Memory staging(device, span.bytes, Memory::Place::Host);
  Commands commands(device);
  commands.begin();
  commands.copy(*span.memory, span.offset, staging, 0, span.bytes);
  commands.barrier(kTransfer, kHost);
  commands.end();
  commands.execute(0);
  staging.invalidate();
  std::memcpy(out, staging.data(), span.bytes);
}

void duplicate(Device& device, const Memory& from, const Memory& to) {
  Commands commands(device);
  commands.begin();
  commands.copy(from, 0, to, 0, from.bytes());
  commands.end();
  commands.execute(0);
}

}  // namespace pumice::vulkan
