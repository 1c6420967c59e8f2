#include "formats/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <system_error>

#include "ir/array.h"
#include "ir/fail.h"

namespace pumice {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Bytes copy_of(const Bytes& bytes) {
  const Array copy = Array::allocate(DType::UInt8, {std::ssize(bytes.data)});
  std::ranges::copy(bytes.data, copy.data);
  return {{copy.data, bytes.data.size()}, copy.owner};
}

OpenFile::OpenFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail("cannot open {}: {}", path_.string(), last_error());
  closer_ = {nullptr, [descriptor = descriptor_](void*) { close(descriptor); }};
  opened_ = stamp();
}

OpenFile::Stamp OpenFile::stamp() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode))
    fail("cannot open {}: it is not a file", path_.string());
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

bool OpenFile::can_stay_open() const {
  rlimit limit = {};
  // A new descriptor has the lowest number that is free.
  return getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
         static_cast<rlim_t>(descriptor_) < limit.rlim_cur / 2;
}

Bytes OpenFile::map() const {
  const auto size = static_cast<size_t>(opened_.size);
  if (size == 0) return {};
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (memory == MAP_FAILED) fail("cannot map {}: {}", path_.string(), last_error());
  Bytes bytes{{static_cast<std::byte*>(memory), size},
              {memory, [size](void* mapping) { munmap(mapping, size); }}};
  if (bytes.text().starts_with("version https://git-lfs"))
    fail("{} is a Git LFS pointer. Fetch its contents with `git lfs pull`", path_.string());
  return bytes;
}

Bytes map_file(const std::filesystem::path& path) { return OpenFile(path).map(); }

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // A rename would replace a link, a pipe or a device such as /dev/stdout by a plain file.
  const bool in_place = fs::is_other(path, ignored) || path.parent_path() == "/dev";
  const fs::path target =
      !in_place && fs::is_regular_file(path, ignored) ? fs::canonical(path, ignored) : path;
  fs::path partial = target;
  if (!in_place) partial.replace_filename(fmt::format(".{:08x}.partial", std::random_device()()));
  std::ofstream file(partial, std::ios::binary);
  for (const std::string_view part : parts) file << part;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (file && !in_place) fs::rename(partial, target, error);
  if (error || !file) {
    if (!in_place) fs::remove(partial, ignored);
    fail("cannot write {}: {}", path.string(), error.message());
  }
}

}  // namespace pumice
