#pragma once

#include <memory>
#include <utility>

namespace pumice {

/// Replaces a Vulkan function until the end of the scope.
template <typename Function>
auto replace(Function& slot, std::type_identity_t<Function> replacement) {
  const Function original = std::exchange(slot, replacement);
  return std::shared_ptr<void>(nullptr, [&slot, original](void*) { slot = original; });
}

}  // namespace pumice
