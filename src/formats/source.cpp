#include "formats/source.h"

#include <algorithm>

#include "ir/fail.h"

namespace pumice {
namespace {

void require_as_opened(const OpenFile& file) {
  if (!file.has_changed()) return;
  fail(
      "{} was overwritten after it was loaded, and its weights are gone. Load it again. To replace "
      "a file that is in use, write another and rename it",
      file.path().string());
}

}  // namespace

Source::Source(const std::filesystem::path& model) { add(model); }

std::vector<std::filesystem::path> Source::neighbours(std::string_view extension) const {
  const std::filesystem::path folder =
      model().path.has_parent_path() ? model().path.parent_path() : ".";
  std::vector<std::filesystem::path> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == extension) paths.push_back(entry->path());
  }
  std::ranges::sort(paths);
  return paths;
}

Bytes Source::add(const std::filesystem::path& path) {
  OpenFile file(path);
  Bytes bytes = file.map();
  if (file.can_stay_open()) {
    watched_.push_back(std::move(file));
  } else {
    // ExecuTorch may write a file for each weight. One that cannot be watched is copied.
    bytes = copy_of(bytes);
    require_as_opened(file);
  }
  files_.push_back({path, bytes});
  return bytes;
}

void Source::require_unchanged() const { std::ranges::for_each(watched_, require_as_opened); }

}  // namespace pumice
