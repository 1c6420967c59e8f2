// For this folder alone, which is a unit of its own, since these headers define many macros.
#pragma once

#include <windows.h>

#include <filesystem>

#include "base/os/descriptor.h"

namespace pumice::os {

inline HANDLE handle_of(const Descriptor& descriptor) {
  return reinterpret_cast<HANDLE>(*descriptor);
}

/// Some calls fail with null, and others with INVALID_HANDLE_VALUE, which is -1.
inline Descriptor owning(HANDLE handle) {
  return Descriptor(handle ? reinterpret_cast<Descriptor::Number>(handle) : -1);
}

/// Others may go on reading, writing, renaming and deleting the file, as on other systems.
inline Descriptor open_shared(const std::filesystem::path& path, DWORD access, DWORD creation,
                              DWORD flags = FILE_ATTRIBUTE_NORMAL,
                              SECURITY_ATTRIBUTES* security = nullptr) {
  return owning(CreateFileW(path.c_str(), access,
                            FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, security,
                            creation, flags, nullptr));
}

inline OVERLAPPED at_offset(uint64_t offset) {
  OVERLAPPED place = {};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return place;
}

/// The size of one read or write has 32 bits, and network drives refuse the larger ones.
constexpr size_t kLargestTransfer = 16 << 20;

/// The text that `ask(buffer, size)` writes, given that it returns the length. Empty if it fails.
template <typename Ask>
std::wstring asked_text(const Ask& ask) {
  constexpr DWORD kLongest = 1 << 15;  // of a path, and of a variable
  std::wstring text(kLongest, L'\0');
  const DWORD length = ask(text.data(), kLongest);
  return text.substr(0, length < kLongest ? length : 0);
}

}  // namespace pumice::os
