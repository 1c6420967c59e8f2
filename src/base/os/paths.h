// A path that is held as text is UTF-8. On Windows the standard's own conversions would use the
// code page of whichever program has loaded the library.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace pumice {

std::string utf8(const std::filesystem::path& path);
std::filesystem::path utf8_path(std::string_view text);

}  // namespace pumice
