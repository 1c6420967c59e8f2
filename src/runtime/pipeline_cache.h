#pragma once

#include <map>

#include "backends/vulkan/recording.h"
#include "compiler/executable.h"

namespace pumice {

/// The pipelines of a program. Each lasts while something uses it.
class PipelineCache {
 public:
  /// For the dispatches of `commands`. New ones are compiled side by side. Throws KernelsRejected.
  vulkan::Pipelines get(const std::shared_ptr<vulkan::Device>& device, const Executable& executable,
                        const std::vector<Tile>& tiles, const CommandList& commands);

 private:
  std::map<std::pair<const vulkan::Device*, std::string>, std::weak_ptr<const vulkan::Pipeline>>
      known_;  // by source
};

}  // namespace pumice
