#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "base/bytes.h"
#include "base/os/input_file.h"
#include "base/turns.h"

namespace pumice {

/// A file as it was when it was opened. The first read of each block notes its checksum, and trusts
/// the file's times to say that it is still the original. Later reads go by the checksum alone.
class FrozenFile {
 public:
  explicit FrozenFile(os::InputFile file);

  /// Aligned for any element. While they are held, the same range gives the same memory.
  Bytes read(uint64_t offset, uint64_t size);
  /// Notes the checksums of the blocks that were never read.
  void settle();

 private:
  using Range = std::pair<uint64_t, uint64_t>;
  Bytes shared(const Range& range, const Bytes& fresh);
  void read_into(uint64_t offset, std::span<std::byte> out);
  void read_blocks(uint64_t offset, std::span<std::byte> out);

  os::InputFile file_;
  std::vector<std::atomic<uint64_t>> checksums_;  // 0 until the block is read
  Turns turns_;
  std::map<Range, std::weak_ptr<void>> held_;
};

}  // namespace pumice
