#pragma once

#include <filesystem>
#include <map>

#include "kernels/template.h"
#include "pumice/options.h"

namespace pumice {

/// By the name of a problem, or the short form of that.
using TunedTiles = std::map<std::string, Tile>;

/// It may be wrong for the problem: files are edited, and a short name stands for many.
std::optional<Tile> tuned_tile(const TunedTiles& tiles, const Problem& problem);

std::filesystem::path tuning_path(const Options& options);

/// The entries for this device and driver. A file that the user named must be readable; the one in
/// the cache folder need not be.
TunedTiles read_tuning(const Options& options, const DeviceProfile& profile);

/// Makes the file's folder, and fails now if `save_tuning` would. Gives the options to load with,
/// since the file need not exist yet.
Options prepare_tuning(Options options);
/// Adds to the file, and keeps all else that is in it.
void save_tuning(const Options& options, const DeviceProfile& profile, const TunedTiles& tiles);

}  // namespace pumice
