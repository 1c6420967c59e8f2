#pragma once

#include <algorithm>
#include <functional>

#include "backends/vulkan/device.h"

namespace pumice::vulkan {

struct Span {
  const Memory* memory;
  int64_t offset;
  int64_t bytes;

  bool overlaps(const Span& other) const {
    return **memory == **other.memory &&
           std::max(offset, other.offset) < std::min(offset + bytes, other.offset + other.bytes);
  }
};

/// Has `fill` write the bytes of each span, given its position, and sends them to the device.
void upload(Device& device, const std::vector<Span>& spans,
            const std::function<void(size_t, std::byte*)>& fill);
void download(Device& device, const Span& span, std::byte* out);
/// Copies all of `from` to `to`, which is as large.
void duplicate(Device& device, const Memory& from, const Memory& to);

}  // namespace pumice::vulkan
