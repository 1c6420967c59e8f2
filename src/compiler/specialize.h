// From an executable to what runs at given sizes. Like `compile`, these only compute.
#pragma once

#include "compiler/buckets.h"
#include "compiler/schedule/memory.h"
#include "device/shader.h"

namespace pumice {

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

/// Throws KernelsRejected.
CommandList commands_for(const Executable& executable, const std::vector<Tile>& tiles,
                         const Sizes& sizes, Fit fit = Fit::Tight);
/// The number of workgroups that each kernel has with these tiles.
std::vector<Expr> grids_for(const Executable& executable, const std::vector<Tile>& tiles);
/// Gives each dispatch its number of workgroups and its work.
void set_grids(CommandList& commands, const Executable& executable, const std::vector<Expr>& grids,
               const Sizes& sizes);
/// The shader of each dispatch, in order. Throws KernelsRejected.
std::vector<Shader> shaders_for(const Executable& executable, const std::vector<Tile>& tiles,
                                const CommandList& commands);

}  // namespace pumice
