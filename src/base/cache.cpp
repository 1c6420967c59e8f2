#include "base/cache.h"

#include "base/os/output_file.h"
#include "base/os/system.h"

namespace pumice {

std::filesystem::path cache_folder(std::string_view kind) { return os::cache_directory() / kind; }

std::filesystem::path prepare_cache_folder(std::string_view kind) {
  const std::filesystem::path folder = cache_folder(kind);
  os::create_private_folder(folder);
  std::error_code is_anothers;
  std::filesystem::permissions(folder, std::filesystem::perms::owner_all, is_anothers);
  return folder;
}

}  // namespace pumice
