#include "base/os/input_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fail.h"

namespace pumice::os {

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)),
      opened_(stamp()) {
  constexpr std::string_view kPointer = "version https://git-lfs";
  std::string opening(kPointer.size(), ' ');
  if (read(0, std::as_writable_bytes(std::span(opening))) && opening == kPointer)
    fail("{} is a Git LFS pointer. Fetch its contents with `git lfs pull`", path_.string());
}

InputFile::InputFile(int descriptor, std::filesystem::path name)
    : path_(std::move(name)),
      descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)),
      opened_(stamp()) {}

InputFile::Stamp InputFile::stamp() const {
  struct stat status = {};
  if (!descriptor_ || fstat(*descriptor_, &status) != 0)
    fail("cannot open {}: {}", path_.string(), last_error());
  if (!S_ISREG(status.st_mode)) fail("cannot open {}: it is not a file", path_.string());
  return {static_cast<uint64_t>(status.st_size),
          status.st_nlink,
          {status.st_mtim.tv_sec, status.st_mtim.tv_nsec},
          {status.st_ctim.tv_sec, status.st_ctim.tv_nsec}};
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

bool InputFile::has_changed() const {
  const Stamp now = stamp();
  // Losing a name, as when another file is renamed over it, counts as a change too.
  return now.size != opened_.size || now.modified != opened_.modified ||
         (now.changed != opened_.changed && now.names == opened_.names);
}

bool InputFile::can_stay_open() const {
  rlimit limit = {};
  // A new descriptor has the lowest number that is free.
  return getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
         static_cast<rlim_t>(*descriptor_) < limit.rlim_cur / 2;
}

}  // namespace pumice::os
