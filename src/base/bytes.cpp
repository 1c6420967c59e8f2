#include "base/bytes.h"

#include <new>

#include "base/fail.h"
#include "base/os/input_file.h"
#include "base/os/paths.h"
#include "base/os/system.h"

namespace pumice {

Bytes Bytes::try_allocate(size_t size) {
  constexpr size_t kCacheLine = 64;
  // The kernel may promise more than it has, and then kill the process that uses it.
  static const size_t kInstalled = os::installed_memory();
  // Aligned here: glibc's aligned allocation cannot reuse a freed block of the same size, so the
  // temporaries between weights that are kept would stay as holes.
  size_t room = size + kCacheLine - 1;
  void* memory = size < kInstalled ? operator new(room, std::nothrow) : nullptr;
  if (!memory) return {};
  const std::shared_ptr<void> block(memory, [](void* unused) { operator delete(unused); });
  std::align(kCacheLine, size, memory, room);
  return {{static_cast<std::byte*>(memory), size}, {block, memory}};
}

Bytes Bytes::allocate(size_t size) {
  Bytes bytes = try_allocate(size);
  if (!bytes.owner) fail("out of host memory for {} bytes", size);
  return bytes;
}

Bytes read_file(const std::filesystem::path& path) {
  const os::InputFile file(path);
  Bytes bytes = Bytes::try_allocate(file.size());
  if (!bytes.owner) fail("{} is too large to be read into memory", utf8(path));
  if (!file.read(0, bytes.data)) fail("{} was cut short while it was being read", utf8(path));
  return bytes;
}

}  // namespace pumice
