// From an executable to what runs at given sizes. Like `compile`, these only compute.
#pragma once

#include "compiler/executable.h"
#include "device/shader.h"

namespace pumice {

/// The sizes that stand for `sizes` when tiles are chosen. There are at most four such buckets.
Sizes bucket_of(const Executable& executable, const Sizes& sizes);

/// The tile of each kernel. Throws KernelsRejected.
std::vector<Tile> choose_tiles(const Executable& executable, const Sizes& bucket);
/// The same, but quick for the bucket that it was compiled for.
std::vector<Tile> tiles_for(const Executable& executable, const Sizes& bucket);
bool is_tuned(const Executable& executable, const Kernel& kernel, const Tile& tile,
              const Sizes& bucket);
/// The best tile that needs clearly fewer registers than `tile`, if there is one.
std::optional<Tile> leaner_tile(const Executable& executable, const Kernel& kernel,
                                const Tile& tile, const Sizes& bucket);
/// What chose a kernel's tile.
std::string rule_for(const Executable& executable, const Kernel& kernel, const Tile& tile,
                     const Sizes& bucket);

/// With `keep_all`, no activation is overwritten. Throws KernelsRejected.
CommandList commands_for(const Executable& executable, const std::vector<Tile>& tiles,
                         const Sizes& sizes, bool keep_all = false);
/// Gives each dispatch the number of workgroups that it has with these tiles.
void set_grids(CommandList& commands, const Executable& executable, const std::vector<Tile>& tiles,
               const Sizes& sizes);
/// The shader of each dispatch, in order. Throws KernelsRejected.
std::vector<Shader> shaders_for(const Executable& executable, const std::vector<Tile>& tiles,
                                const CommandList& commands);

}  // namespace pumice
