// What is kept between runs to save time. It may hold weights, so it is private to its user.
#pragma once

#include <filesystem>
#include <string_view>

#include "base/os/system.h"

namespace pumice {

/// The folder that `choose_cache_root` gave, or PUMICE_CACHE_DIR, or else the system's usual one.
std::filesystem::path cache_root(os::System system = os::kSystem);
/// For the whole process, from any thread. An empty path takes the choice back.
void choose_cache_root(const std::filesystem::path& folder);

/// The folder of one kind of entry, which need not exist.
std::filesystem::path cache_folder(std::string_view kind);
/// The same, ready to be written to, and closed to other users.
std::filesystem::path prepare_cache_folder(std::string_view kind);

}  // namespace pumice
