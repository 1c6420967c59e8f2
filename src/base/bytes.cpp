#include "base/bytes.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <new>
#include <numeric>

#include "base/arithmetic.h"
#include "base/fail.h"
#include "base/os/input_file.h"
#include "base/os/paths.h"
#include "base/os/system.h"

namespace pumice {
namespace {

constexpr size_t kCacheLine = 64;

// `obtain` and `release` are a pair, such as `calloc` and `free`.
template <typename Obtain>
Bytes aligned_block(size_t size, size_t alignment, Obtain obtain, void (*release)(void*)) {
  // The kernel may promise more than it has, and then kill the process that uses it.
  static const size_t kInstalled = os::installed_memory();
  // Aligned here: glibc's aligned allocation cannot reuse a freed block of the same size, so the
  // temporaries between weights that are kept would stay as holes.
  size_t room = size + alignment - 1;
  void* memory = size < kInstalled ? obtain(room) : nullptr;
  if (!memory) return {};
  const std::shared_ptr<void> block(memory, release);
  std::align(alignment, size, memory, room);
  return {{static_cast<std::byte*>(memory), size}, {block, memory}};
}

Bytes required(Bytes bytes, size_t size) {
  if (!bytes.owner) fail("out of host memory for {} bytes", size);
  return bytes;
}

Bytes uninitialised(size_t size, size_t alignment) {
  const auto obtain = [](size_t room) { return operator new(room, std::nothrow); };
  return aligned_block(size, alignment, obtain, [](void* unused) { operator delete(unused); });
}

}  // namespace

Bytes Bytes::try_allocate(size_t size) { return uninitialised(size, kCacheLine); }

Bytes Bytes::allocate(size_t size) { return allocate(size, kCacheLine); }

Bytes Bytes::allocate(size_t size, size_t alignment) {
  return required(uninitialised(size, alignment), size);
}

Bytes Bytes::zeros(size_t size) {
  const auto obtain = [](size_t room) { return std::calloc(room, 1); };
  return required(aligned_block(size, kCacheLine, obtain, [](void* unused) { std::free(unused); }),
                  size);
}

uint64_t checksum_of(std::string_view bytes) {
  // Each word is mixed first, or the signs of two floats could cancel. The sums overlap in time.
  using Words = std::array<uint64_t, 4>;
  Words sums{};
  const auto add = [&](const char* first, size_t count) {
    Words words{};
    std::memcpy(words.data(), first, count);
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] = hash_combine(sums[i], hash_combine(0, words[i]));
  };
  size_t at = 0;
  for (; at + sizeof(Words) <= bytes.size(); at += sizeof(Words)) add(&bytes[at], sizeof(Words));
  if (at < bytes.size()) add(&bytes[at], bytes.size() - at);
  return std::accumulate(sums.begin(), sums.end(), uint64_t{bytes.size()}, hash_combine);
}

Bytes read_file(const std::filesystem::path& path) {
  const os::InputFile file(path);
  Bytes bytes = Bytes::try_allocate(file.size());
  if (!bytes.owner) fail("{} is too large to be read into memory", utf8(path));
  if (!file.read(0, bytes.data)) fail("{} was cut short while it was being read", utf8(path));
  return bytes;
}

}  // namespace pumice
