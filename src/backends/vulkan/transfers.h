#pragma once

#include <functional>

#include "backends/vulkan/device.h"

namespace pumice::vulkan {

struct Span {
  const Memory* memory;
  int64_t offset;
  int64_t bytes;
};

/// Has `fill` write the bytes of each span, given its position, and sends them to the device.
void upload(Device& device, const std::vector<Span>& spans,
            const std::function<void(size_t, std::byte*)>& fill);
void download(Device& device, const Span& span, std::byte* out);

}  // namespace pumice::vulkan
