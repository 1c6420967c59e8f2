#include "formats/bytes.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <system_error>

#include "ir/fail.h"

namespace pumice {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Bytes map_file(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) fail("cannot open {}: {}", path.string(), last_error());
  const std::shared_ptr<void> closer(nullptr, [file](void*) { close(file); });

  struct stat status = {};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) {
    fail("cannot open {}: it is not a file", path.string());
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* memory = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (memory == MAP_FAILED) fail("cannot map {}: {}", path.string(), last_error());
  Bytes bytes{{static_cast<std::byte*>(memory), size},
              {memory, [size](void* mapping) { munmap(mapping, size); }}};
  if (bytes.text().starts_with("version https://git-lfs"))
    fail("{} is a Git LFS pointer. Fetch its contents with `git lfs pull`", path.string());
  return bytes;
}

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
