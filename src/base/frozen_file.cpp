#include "base/frozen_file.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/fail.h"
#include "base/os/paths.h"
#include "base/threads.h"

namespace pumice {
namespace {

constexpr int64_t kBlock = 16 << 10;
// As much as is still in the processor's cache when its checksums are taken.
constexpr int64_t kRun = 16 * kBlock;

// Few enough that their checksums are small beside the machine's memory.
size_t count_blocks(const os::InputFile& file) {
  constexpr uint64_t kLargestFile = uint64_t{1} << 40;
  if (file.size() > kLargestFile)
    fail("{} is larger than the limit of {} GiB", utf8(file.path()), kLargestFile >> 30);
  return ceil_div(static_cast<int64_t>(file.size()), kBlock);
}

[[noreturn]] void fail_as_overwritten(const os::InputFile& file) {
  fail(
      "{} was overwritten after it was loaded, and its weights are gone. Load it again. To replace "
      "a file that is in use, remove it and write another",
      utf8(file.path()));
}

}  // namespace

FrozenFile::FrozenFile(os::InputFile file)
    : file_(std::move(file)), checksums_(count_blocks(file_)) {}

// `out` is whole blocks, but for the file's last.
void FrozenFile::read_blocks(uint64_t offset, std::span<std::byte> out) {
  if (!file_.read(offset, out)) fail_as_overwritten(file_);
  const std::string_view text = Bytes{out}.text();
  bool is_original = false;
  for (size_t at = 0; at < text.size(); at += kBlock) {
    const uint64_t checksum = checksum_of(text.substr(at, kBlock)) | 1;
    std::atomic<uint64_t>& known = checksums_[(offset + at) / kBlock];
    if (known == 0 && (is_original || !file_.has_changed())) {
      is_original = true;
      known = checksum;
    }
    if (known != checksum) fail_as_overwritten(file_);
  }
}

void FrozenFile::read_into(uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const uint64_t skipped = offset % kBlock;
    size_t count = std::min<size_t>(out.size() / kBlock * kBlock, kRun);
    if (skipped == 0 && count > 0) {
      read_blocks(offset, out.first(count));
    } else {
      const Bytes block =
          Bytes::allocate(std::min<uint64_t>(kBlock, file_.size() - offset + skipped));
      read_blocks(offset - skipped, block.data);
      count = std::min<size_t>(out.size(), block.data.size() - skipped);
      std::ranges::copy(block.data.subspan(skipped, count), out.begin());
    }
    offset += count;
    out = out.subspan(count);
  }
}

// What is held of `range` already, or else `fresh`, which is then noted.
Bytes FrozenFile::shared(const Range& range, const Bytes& fresh) {
  const Turns::Turn turn(turns_);
  if (turn.answer() != Turns::Answer::Taken) return fresh;
  if (const auto found = held_.find(range); found != held_.end()) {
    if (const std::shared_ptr<void> owner = found->second.lock())
      return {{static_cast<std::byte*>(owner.get()), range.second}, owner};
  }
  if (fresh.owner) held_[range] = fresh.owner;
  return fresh;
}

Bytes FrozenFile::read(uint64_t offset, uint64_t size) {
  if (Bytes held = shared({offset, size}, {}); held.owner) return held;
  const Bytes bytes = Bytes::allocate(size);
  // The threads' shares meet where blocks do.
  const auto lead = static_cast<int64_t>(offset % kBlock);
  parallel_for(lead + std::ssize(bytes.data), 4 * kRun, [&](int64_t begin, int64_t end) {
    begin = std::max(begin, lead);
    read_into(offset + begin - lead, bytes.data.subspan(begin - lead, end - begin));
  });
  return shared({offset, size}, bytes);
}

void FrozenFile::settle() {
  parallel_for(std::ssize(checksums_), 4 * kRun / kBlock, [&](int64_t begin, int64_t end) {
    const Bytes block = Bytes::allocate(kBlock);
    for (uint64_t index = begin; std::cmp_less(index, end); ++index) {
      if (checksums_[index] != 0) continue;
      const uint64_t offset = index * kBlock;
      read_blocks(offset, block.data.first(std::min<uint64_t>(kBlock, file_.size() - offset)));
    }
  });
}

}  // namespace pumice
