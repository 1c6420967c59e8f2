#include "base/bytes.h"

#include <new>

#include "base/fail.h"
#include "base/os/input_file.h"
#include "base/os/system.h"

namespace pumice {

Bytes Bytes::try_allocate(size_t size) {
  static constexpr std::align_val_t kCacheLine{64};
  // The kernel may promise more than it has, and then kill the process that uses it.
  static const size_t kInstalled = os::installed_memory();
  void* memory = size < kInstalled ? operator new(size, kCacheLine, std::nothrow) : nullptr;
  if (!memory) return {};
  return {{static_cast<std::byte*>(memory), size},
          {memory, [](void* unused) { operator delete(unused, kCacheLine); }}};
}

Bytes Bytes::allocate(size_t size) {
  Bytes bytes = try_allocate(size);
  if (!bytes.owner) fail("out of host memory for {} bytes", size);
  return bytes;
}

Bytes read_file(const std::filesystem::path& path) {
  const os::InputFile file(path);
  Bytes bytes = Bytes::try_allocate(file.size());
  if (!bytes.owner) fail("{} is too large to be read into memory", path.string());
  if (!file.read(0, bytes.data)) fail("{} was cut short while it was being read", path.string());
  return bytes;
}

}  // namespace pumice
