// What is kept between runs to save time. It may hold weights, so it is private to its user.
#pragma once

#include <filesystem>
#include <string_view>

namespace pumice {

/// The folder of one kind of entry, which need not exist.
std::filesystem::path cache_folder(std::string_view kind);
/// The same, ready to be written to, and closed to other users.
std::filesystem::path prepare_cache_folder(std::string_view kind);

}  // namespace pumice
