#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "base/bytes.h"
#include "base/os/input_file.h"

namespace pumice {

class FrozenFile;

/// Bytes that never change, in a file or in memory. Those of a file are read only when they are
/// asked for, and a read fails if they are no longer what they were.
class Blob {
 public:
  Blob() = default;
  /// Nobody may write to `memory` from now on.
  explicit Blob(Bytes memory) : memory_(std::move(memory)), size_(memory_.data.size()) {}
  explicit Blob(os::InputFile file);
  /// A whole of its own, even where another blob has the same memory.
  static Blob distinct(Bytes memory);

  /// `size` bytes that are 0 but for `pieces`, which say where parts of `stored` go. Those do not
  /// overlap. Two such blobs of one whole have the same places.
  static Blob sparse(const Blob& stored, uint64_t size, std::map<uint64_t, Blob> pieces);

  uint64_t size() const { return size_; }
  /// Where it starts in the whole that it is a part of.
  uint64_t offset() const { return offset_; }
  /// `size` bytes from `offset`, which must lie within the whole.
  Blob part(uint64_t offset, uint64_t size) const;

  /// In private memory, which other readers may share.
  Bytes read(size_t alignment = 1) const;
  /// Up to `size` bytes from `offset`: fewer, where it ends first.
  Bytes peek(uint64_t offset, uint64_t size) const;
  /// Learns the rest of its file. From then on only a change of the contents makes a read fail,
  /// and not one of the file's times, mode or names.
  void settle() const;

  /// The whole and the offset. Parts that overlap have the same whole.
  using Place = std::pair<uintptr_t, uint64_t>;
  Place place() const;

 private:
  struct Pieces;
  Bytes read_pieces(size_t alignment) const;

  std::shared_ptr<const Pieces> pieces_;  // only if it is sparse
  std::shared_ptr<FrozenFile> file_;
  Bytes memory_;
  std::shared_ptr<const char> identity_;  // only if it is distinct
  uint64_t offset_ = 0;
  uint64_t size_ = 0;
};

}  // namespace pumice
