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
  return {{static_cast<std::byte*>(memory), size},
          {memory, [size](void* mapping) { munmap(mapping, size); }}};
}

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  auto partial = path;
  partial += fmt::format(".{:08x}.partial", std::random_device()());
  std::ofstream file(partial, std::ios::binary);
  for (const std::string_view part : parts) file << part;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (file) std::filesystem::rename(partial, path, error);
  if (error || !file) {
    std::error_code ignored;
    std::filesystem::remove(partial, ignored);
    fail("cannot write {}: {}", path.string(), error.message());
  }
}

}  // namespace pumice
