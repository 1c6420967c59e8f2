#pragma once

#include <filesystem>
#include <map>

#include "compiler/executable.h"
#include "pumice/options.h"

namespace pumice {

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
