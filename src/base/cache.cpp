#include "base/cache.h"

#include <atomic>
#include <utility>
#include <vector>

#include "base/os/output_file.h"
#include "base/os/paths.h"

namespace pumice {
namespace {

// Earlier choices are kept, since another thread may be reading one. A fork could inherit a lock.
struct Choice {
  std::filesystem::path folder;
  const Choice* earlier = nullptr;
};
std::atomic<const Choice*> choice = nullptr;

// Variables, each with a path below its folder.
std::vector<std::pair<const char*, const char*>> cache_places(os::System system) {
  std::vector<std::pair<const char*, const char*>> places{{"PUMICE_CACHE_DIR", ""}};
  if (system == os::System::Windows) {
    places.emplace_back("LOCALAPPDATA", "pumice");
  } else {
    places.emplace_back("XDG_CACHE_HOME", "pumice");
    places.emplace_back("HOME",
                        system == os::System::MacOs ? "Library/Caches/pumice" : ".cache/pumice");
  }
  return places;
}

}  // namespace

std::filesystem::path cache_root(os::System system) {
  if (const Choice* chosen = choice; chosen && !chosen->folder.empty()) return chosen->folder;
  for (const auto& [variable, below] : cache_places(system)) {
    const std::string folder = os::environment_variable(variable);
    if (!folder.empty()) return utf8_path(folder) / below;
  }
  // As in an Android app. No folder can be made here, so nothing is kept.
  return system == os::System::Windows ? "<no cache folder>" : "/dev/null/no cache folder";
}

void choose_cache_root(const std::filesystem::path& folder) {
  auto* latest = new Choice{folder.empty() ? folder : std::filesystem::absolute(folder)};
  latest->earlier = choice.exchange(latest);
}

std::filesystem::path cache_folder(std::string_view kind) { return cache_root() / kind; }

std::filesystem::path prepare_cache_folder(std::string_view kind) {
  const std::filesystem::path folder = cache_folder(kind);
  os::create_private_folder(folder);
  std::error_code is_anothers;
  std::filesystem::permissions(folder, std::filesystem::perms::owner_all, is_anothers);
  return folder;
}

}  // namespace pumice
