#include "base/os/paths.h"

namespace pumice {

std::string utf8(const std::filesystem::path& path) { return path.native(); }

std::filesystem::path utf8_path(std::string_view text) { return text; }

}  // namespace pumice
