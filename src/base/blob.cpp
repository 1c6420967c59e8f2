#include "base/blob.h"

#include <algorithm>

#include "base/frozen_file.h"

namespace pumice {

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

Blob Blob::part(uint64_t offset, uint64_t size) const {
  Blob part = *this;
  part.offset_ += offset;
  part.size_ = size;
  return part;
}

Bytes Blob::read(size_t alignment) const {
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
  const void* whole = memory_.data.data();
  if (file_) whole = file_.get();
  if (identity_) whole = identity_.get();
  return {reinterpret_cast<uintptr_t>(whole), offset_};
}

}  // namespace pumice
