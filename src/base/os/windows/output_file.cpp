#include "base/os/output_file.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "base/fail.h"
#include "base/os/paths.h"
#include "base/os/windows/access.h"
#include "base/os/windows/win32.h"

namespace pumice::os {
namespace {

namespace fs = std::filesystem;

void require(bool succeeded, const fs::path& path) {
  if (succeeded) return;
  const std::string reason = last_error();
  fail("cannot write {}: {}", utf8(path), reason);
}

bool write_all(const Descriptor& file, std::string_view bytes) {
  for (DWORD count = 0; !bytes.empty(); bytes.remove_prefix(count)) {
    const auto wanted = static_cast<DWORD>(std::min(bytes.size(), kLargestTransfer));
    if (!WriteFile(handle_of(file), bytes.data(), wanted, &count, nullptr)) return false;
  }
  return true;
}

bool has_attribute(const fs::path& path, DWORD attribute) {
  const DWORD attributes = GetFileAttributesW(path.c_str());
  return attributes != INVALID_FILE_ATTRIBUTES && (attributes & attribute) != 0;
}

fs::path full_path(const fs::path& path) {
  return asked_text([&](wchar_t* buffer, DWORD size) {
    return GetFullPathNameW(path.c_str(), size, buffer, nullptr);
  });
}

fs::path after_links(const fs::path& path) {
  if (!has_attribute(path, FILE_ATTRIBUTE_REPARSE_POINT)) return full_path(path);
  const Descriptor file = open_shared(path, 0, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
  require(bool(file), path);
  return asked_text([&](wchar_t* buffer, DWORD size) {
    return GetFinalPathNameByHandleW(handle_of(file), buffer, size, 0);
  });
}

bool set_deleted_on_close(const Descriptor& file, bool is_deleted) {
  FILE_DISPOSITION_INFO disposition = {is_deleted};
  return SetFileInformationByHandle(handle_of(file), FileDispositionInfo, &disposition,
                                    sizeof(disposition));
}

// In one step, even while `target` is open. NTFS can do that.
bool rename_as_posix(const fs::path& source, const fs::path& target) {
  // FILE_RENAME_INFO with its flags, and FileRenameInfoEx, which MinGW's headers lack.
  struct Rename {
    DWORD flags;
    HANDLE folder;
    DWORD name_bytes;
    wchar_t name[1];
  };
  constexpr auto kRenameWithFlags = static_cast<FILE_INFO_BY_HANDLE_CLASS>(22);
  constexpr DWORD kReplaceIfExists = 1;
  constexpr DWORD kPosixSemantics = 2;

  const Descriptor file = open_shared(source, DELETE, OPEN_EXISTING);
  const auto name_bytes = static_cast<DWORD>(target.native().size() * sizeof(wchar_t));
  const Rename head{kReplaceIfExists | kPosixSemantics, nullptr, name_bytes, {}};
  std::vector<char> request(sizeof(head) + name_bytes);
  CopyMemory(request.data(), &head, offsetof(Rename, name));
  CopyMemory(request.data() + offsetof(Rename, name), target.c_str(), name_bytes);
  return file && SetFileInformationByHandle(handle_of(file), kRenameWithFlags, request.data(),
                                            static_cast<DWORD>(request.size()));
}

// On other file systems an open file cannot be replaced, but it can be moved out of the way.
bool rename_over(const fs::path& source, const fs::path& target, const fs::path& aside) {
  if (rename_as_posix(source, target)) return true;
  if (MoveFileExW(source.c_str(), target.c_str(), MOVEFILE_REPLACE_EXISTING)) return true;
  if (has_attribute(target, FILE_ATTRIBUTE_DIRECTORY)) return false;
  if (!MoveFileExW(target.c_str(), aside.c_str(), 0)) return false;
  const bool is_done = MoveFileExW(source.c_str(), target.c_str(), 0);
  const DWORD error = GetLastError();
  is_done ? DeleteFileW(aside.c_str()) : MoveFileExW(aside.c_str(), target.c_str(), 0);
  SetLastError(error);
  return is_done;
}

}  // namespace

OutputFile::OutputFile(fs::path path, Purpose purpose) : path_(std::move(path)), purpose_(purpose) {
  if (is_pipe_or_device(path_)) {
    descriptor_ = open_shared(path_, GENERIC_WRITE, OPEN_EXISTING);
  } else {
    target_ = after_links(path_);
    require(!target_.empty(), path_);
    open_beside_target();
  }
  require(bool(descriptor_), path_);
}

void OutputFile::open_beside_target() {
  if (has_attribute(target_, FILE_ATTRIBUTE_DIRECTORY) || !target_.has_filename())
    fail("cannot write {}: it is a folder", utf8(path_));
  // This finds a name that is not allowed, and a file that is read-only or another program's.
  const bool exists = bool(open_shared(target_, GENERIC_WRITE | DELETE, OPEN_EXISTING));
  require(exists || GetLastError() == ERROR_FILE_NOT_FOUND || purpose_ != Purpose::UserFile, path_);

  Access access = purpose_ == Purpose::UserFile ? Access::like(target_) : Access::user_only();
  const fs::path partial = hidden_name();
  descriptor_ = open_shared(partial, GENERIC_READ | GENERIC_WRITE | DELETE, CREATE_NEW,
                            FILE_ATTRIBUTE_NORMAL, access.attributes());
  require(bool(descriptor_), path_);
  partial_ = partial;
  set_deleted_on_close(descriptor_, true);  // Then nothing is left even if the process is killed.
}

OutputFile::~OutputFile() {
  if (!partial_.empty()) DeleteFileW(partial_.c_str());
}

void OutputFile::write(std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) require(write_all(descriptor_, part), path_);
}

void OutputFile::finish() {
  if (descriptor_ && !target_.empty()) {
    require(purpose_ == Purpose::CheckedCache || FlushFileBuffers(handle_of(descriptor_)), path_);
    require(set_deleted_on_close(descriptor_, false), path_);
  }
  descriptor_ = Descriptor();
}

void OutputFile::commit() {
  finish();
  require(target_.empty() || rename_over(partial_, target_, hidden_name()), path_);
  partial_.clear();
}

// NUL and CON become \\.\NUL and \\.\CON, and pipes are under \\.\pipe.
bool is_pipe_or_device(const fs::path& path) {
  return full_path(path).native().starts_with(LR"(\\.\)");
}

void create_private_folder(const fs::path& folder) {
  if (folder.empty() || has_attribute(folder, FILE_ATTRIBUTE_DIRECTORY)) return;
  if (folder.has_relative_path()) create_private_folder(folder.parent_path());
  Access access = Access::user_only();
  if (!CreateDirectoryW(folder.c_str(), access.attributes()) &&
      GetLastError() != ERROR_ALREADY_EXISTS) {
    const std::string reason = last_error();
    fail("cannot create the folder {}: {}", utf8(folder), reason);
  }
}

LogFile::LogFile(fs::path path)
    : path_(std::move(path)),
      descriptor_(open_shared(path_, GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS)) {
  // A lock also keeps readers out, so it is on a byte that no file reaches.
  OVERLAPPED place = at_offset(uint64_t{1} << 62);
  require(
      descriptor_ && LockFileEx(handle_of(descriptor_), LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, &place),
      path_);
}

void LogFile::append(std::string_view text) {
  const HANDLE file = handle_of(descriptor_);
  LARGE_INTEGER size = {};
  require(SetFilePointerEx(file, {}, &size, FILE_END), path_);
  if (write_all(descriptor_, text) && FlushFileBuffers(file)) return;
  const std::string reason = last_error();
  if (SetFilePointerEx(file, size, nullptr, FILE_BEGIN)) SetEndOfFile(file);
  fail("cannot write {}: {}", utf8(path_), reason);
}

}  // namespace pumice::os
