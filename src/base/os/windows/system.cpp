#include "base/os/system.h"

#include <io.h>

#include <algorithm>
#include <bit>

#include "base/os/paths.h"
#include "base/os/windows/win32.h"
// It needs windows.h first.
#include <tlhelp32.h>

namespace pumice::os {
namespace {

// A process's threads are listed in the order in which they started.
DWORD first_thread() {
  const Descriptor snapshot = owning(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0));
  THREADENTRY32 thread = {};
  thread.dwSize = sizeof(thread);
  for (BOOL found = Thread32First(handle_of(snapshot), &thread); found;
       found = Thread32Next(handle_of(snapshot), &thread)) {
    if (thread.th32OwnerProcessID == GetCurrentProcessId()) return thread.th32ThreadID;
  }
  return 0;
}

}  // namespace

size_t installed_memory() {
  MEMORYSTATUSEX status = {};
  status.dwLength = sizeof(status);
  return GlobalMemoryStatusEx(&status) ? status.ullTotalPhys : SIZE_MAX;
}

int processor_count() {
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  // A mask covers one group of 64, and is 0 for a process that spans several.
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != 0)
    return std::popcount(allowed);
  return std::max(1, static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS)));
}

std::string processor_name() {
  wchar_t name[256] = {};
  DWORD size = sizeof(name);
  RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)",
               L"ProcessorNameString", RRF_RT_REG_SZ, nullptr, name, &size);
  std::string text = utf8(name);
  text.erase(text.find_last_not_of(' ') + 1);
  return text.empty() ? "CPU" : text;
}

std::string environment_variable(const char* name) {
  return utf8(asked_text([&](wchar_t* buffer, DWORD size) {
    return GetEnvironmentVariableW(utf8_path(name).c_str(), buffer, size);
  }));
}

int fork_depth() { return 0; }

int fork_count() { return 0; }

bool is_main_thread() {
  static const DWORD first = first_thread();
  return GetCurrentThreadId() == first;
}

// A console obeys escape sequences only once it is asked to.
bool is_terminal(std::FILE* stream) {
  if (_fileno(stream) < 0) return false;  // A program with windows has no streams.
  const auto console = reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream)));
  DWORD mode = 0;
  return GetConsoleMode(console, &mode) &&
         SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
}

// From the system's folder or the program's, and never from the current one.
void* open_library(const std::string& name) {
  return LoadLibraryExW(utf8_path(name).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace pumice::os
