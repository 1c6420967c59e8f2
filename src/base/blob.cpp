#include "base/blob.h"

#include <algorithm>

#include "base/frozen_file.h"

namespace pumice {

struct Blob::Pieces {
  Blob stored;
  std::map<uint64_t, Blob> by_start;
};

Blob::Blob(os::InputFile file) : size_(file.size()) {
  const bool stays_open = file.can_stay_open();
  file_ = std::make_shared<FrozenFile>(std::move(file));
  // ExecuTorch may write a file for each weight.
  if (!stays_open) memory_ = std::exchange(file_, nullptr)->read(0, size_);
}

Blob Blob::distinct(Bytes memory) {
  Blob blob(std::move(memory));
  blob.identity_ = std::make_shared<char>();
  return blob;
}

Blob Blob::sparse(const Blob& stored, uint64_t size, std::map<uint64_t, Blob> pieces) {
  Blob blob;
  blob.pieces_ = std::make_shared<Pieces>(Pieces{stored, std::move(pieces)});
  blob.size_ = size;
  return blob;
}

Bytes Blob::read_pieces(size_t alignment) const {
  const std::map<uint64_t, Blob>& pieces = pieces_->by_start;
  auto next = pieces.upper_bound(offset_);
  if (next != pieces.begin()) {
    const auto& [start, piece] = *--next;
    if (offset_ + size_ <= start + piece.size())
      return piece.part(offset_ - start, size_).read(alignment);
  }
  const Bytes all = Bytes::zeros(size_);
  for (; next != pieces.end() && next->first < offset_ + size_; ++next) {
    const auto& [start, piece] = *next;
    const uint64_t from = std::max(start, offset_);
    std::ranges::copy(piece.peek(from - start, offset_ + size_ - from).data,
                      all.data.subspan(from - offset_).begin());
  }
  return all;
}

Blob Blob::part(uint64_t offset, uint64_t size) const {
  Blob part = *this;
  part.offset_ += offset;
  part.size_ = size;
  return part;
}

Bytes Blob::read(size_t alignment) const {
  if (pieces_) return read_pieces(alignment);
  if (file_) return file_->read(offset_, size_);
  const std::span<std::byte> own = memory_.data.subspan(offset_, size_);
  if (reinterpret_cast<uintptr_t>(own.data()) % alignment == 0) return {own, memory_.owner};
  Bytes copy = Bytes::allocate(size_);
  std::ranges::copy(own, copy.data.begin());
  return copy;
}

Bytes Blob::peek(uint64_t offset, uint64_t size) const {
  offset = std::min(offset, size_);
  return part(offset, std::min(size, size_ - offset)).read();
}

void Blob::settle() const {
  if (file_) file_->settle();
}

Blob::Place Blob::place() const {
  // No other whole starts within that one.
  if (pieces_) return {pieces_->stored.place().first + 1, offset_};
  const void* whole = memory_.data.data();
  if (file_) whole = file_.get();
  if (identity_) whole = identity_.get();
  return {reinterpret_cast<uintptr_t>(whole), offset_};
}

}  // namespace pumice
