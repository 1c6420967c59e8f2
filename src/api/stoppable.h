#pragma once

#include "base/progress.h"
#include "pumice/error.h"

namespace pumice {

/// Does `work`, which throws Cancelled at its next checkpoint once `should_stop`, if any, says so.
auto stoppable(const std::function<bool()>& should_stop, const auto& work) {
  if (!should_stop) return work();
  const Watcher watcher({.on_checkpoint = [&] {
    if (should_stop()) throw Cancelled();
  }});
  return work();
}

}  // namespace pumice
