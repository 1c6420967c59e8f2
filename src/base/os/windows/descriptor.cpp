#include "base/os/descriptor.h"

#include "base/os/paths.h"
#include "base/os/windows/win32.h"

namespace pumice::os {

Descriptor::~Descriptor() {
  const DWORD error = GetLastError();  // which may not have been reported yet
  if (*this) CloseHandle(handle_of(*this));
  SetLastError(error);
}

Descriptor Descriptor::duplicate(Number number) {
  HANDLE copy = nullptr;
  SetLastError(ERROR_INVALID_HANDLE);
  if (number == -1) return Descriptor();  // As a handle, that is this process.
  DuplicateHandle(GetCurrentProcess(), reinterpret_cast<HANDLE>(number), GetCurrentProcess(), &copy,
                  0, FALSE, DUPLICATE_SAME_ACCESS);
  return owning(copy);
}

std::string last_error() {
  const DWORD error = GetLastError();
  std::wstring text = asked_text([&](wchar_t* buffer, DWORD size) {
    return FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, nullptr,
                          error, 0, buffer, size / 2, nullptr);
  });
  text.erase(text.find_last_not_of(L". \r\n") + 1);
  return text.empty() ? "Windows error " + std::to_string(error) : utf8(text);
}

}  // namespace pumice::os
