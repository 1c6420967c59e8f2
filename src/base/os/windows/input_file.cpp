#include "base/os/input_file.h"

#include <algorithm>

#include "base/fail.h"
#include "base/os/paths.h"
#include "base/os/windows/win32.h"

namespace pumice::os {

// The flag lets a folder be opened, so that the error can say what it is.
Descriptor InputFile::open_to_read(const std::filesystem::path& path) {
  return open_shared(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
}

InputFile::Stamp InputFile::stamp() const {
  const HANDLE file = handle_of(descriptor_);
  const bool is_stream = descriptor_ && GetFileType(file) != FILE_TYPE_DISK;
  FILE_BASIC_INFO times = {};
  FILE_STANDARD_INFO status = {};
  if (!is_stream &&
      !(descriptor_ && GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof(times)) &&
        GetFileInformationByHandleEx(file, FileStandardInfo, &status, sizeof(status)))) {
    const std::string reason = last_error();
    fail("cannot open {}: {}", utf8(path_), reason);
  }
  if (is_stream || status.Directory) fail("cannot open {}: it is not a file", utf8(path_));
  return {static_cast<uint64_t>(status.EndOfFile.QuadPart),
          status.NumberOfLinks,
          {times.LastWriteTime.QuadPart, 0},
          {times.ChangeTime.QuadPart, 0}};
}

bool InputFile::read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    OVERLAPPED place = at_offset(offset);
    DWORD count = 0;
    const auto wanted = static_cast<DWORD>(std::min(out.size(), kLargestTransfer));
    if (!ReadFile(handle_of(descriptor_), out.data(), wanted, &count, &place) &&
        GetLastError() != ERROR_HANDLE_EOF) {
      const std::string reason = last_error();
      fail("cannot read {}: {}", utf8(path_), reason);
    }
    if (count == 0) return false;
    offset += count;
    out = out.subspan(count);
  }
  return true;
}

// A process may have millions of handles.
bool InputFile::can_stay_open() const { return true; }

}  // namespace pumice::os
