#include "base/os/input_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fail.h"

namespace pumice::os {

Descriptor InputFile::open_to_read(const std::filesystem::path& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

InputFile::Stamp InputFile::stamp() const {
  struct stat status = {};
  if (!descriptor_ || fstat(*descriptor_, &status) != 0)
    fail("cannot open {}: {}", path_.string(), last_error());
  if (!S_ISREG(status.st_mode)) fail("cannot open {}: it is not a file", path_.string());
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec, changed = status.st_ctimespec;
#else
  const timespec modified = status.st_mtim, changed = status.st_ctim;
#endif
  return {static_cast<uint64_t>(status.st_size),
          status.st_nlink,
          {modified.tv_sec, modified.tv_nsec},
          {changed.tv_sec, changed.tv_nsec}};
}

bool InputFile::read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(*descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count == 0) return false;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read {}: {}", path_.string(), last_error());
    offset += count;
    out = out.subspan(count);
  }
  return true;
}

bool InputFile::can_stay_open() const {
  rlimit limit = {};
  // A new descriptor has the lowest number that is free.
  return getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
         static_cast<rlim_t>(*descriptor_) < limit.rlim_cur / 2;
}

}  // namespace pumice::os
