#pragma once

#include <functional>

#include "backends/vulkan/recording.h"
#include "compiler/executable.h"

namespace pumice {

/// By kernel.
struct CompiledTiles {
  std::vector<Tile> tiles;
  vulkan::Pipelines pipelines;
};

/// Compiles the kernels that run. Throws KernelsRejected.
using CompileTiles = std::function<vulkan::Pipelines(const std::vector<Tile>&)>;

/// Compiles `tiles`. Where the driver says that a kernel spills registers, it gets the next tile
/// that does not, if one of the next few is such. A tuned tile was timed, and stays.
CompiledTiles compile_without_spills(const Executable& executable, const Sizes& bucket,
                                     const std::vector<Tile>& tiles, const CompileTiles& compile);

}  // namespace pumice
