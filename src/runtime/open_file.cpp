#include "runtime/open_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ir/fail.h"

namespace pumice {

OpenFile::OpenFile(const std::filesystem::path& path)
    : name_(path.string()),
      descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)),
      at_load_(size_and_time()) {}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::pair<int64_t, int64_t> OpenFile::size_and_time() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) return {};
  return {status.st_size, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

void OpenFile::require_unchanged() const {
  if (size_and_time() == at_load_) return;
  fail(
      "{} was overwritten after it was loaded, and its weights are gone. Load it again. To replace "
      "a file that is in use, write another and rename it",
      name_);
}

Bytes OpenFile::contents() const {
  require_unchanged();
  return map_file(fmt::format("/proc/self/fd/{}", descriptor_));
}

}  // namespace pumice
