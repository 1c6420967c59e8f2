#include "base/os/process.h"

#include <fcntl.h>
#include <io.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>

#include "base/fail.h"
#include "base/os/paths.h"
#include "base/os/windows/win32.h"

namespace pumice::os {
namespace {

// A program splits its own command line. Backslashes are special to it only before a quote.
std::string as_one_word(const std::string& word) {
  std::string text = "\"";
  size_t backslashes = 0;
  for (const char letter : word) {
    if (letter == '"') text.append(backslashes + 1, '\\');
    backslashes = letter == '\\' ? backslashes + 1 : 0;
    text += letter;
  }
  return text.append(backslashes, '\\') + '"';
}

Descriptor inheritable(HANDLE handle) {
  Descriptor copy = Descriptor::duplicate(reinterpret_cast<Descriptor::Number>(handle));
  if (copy) SetHandleInformation(handle_of(copy), HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
  return copy;
}

// Its processes are killed when it is closed, as it is however this process ends.
Descriptor make_job() {
  Descriptor job = owning(CreateJobObjectW(nullptr, nullptr));
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {};
  limits.BasicLimitInformation.LimitFlags =
      JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
  if (!job || !SetInformationJobObject(handle_of(job), JobObjectExtendedLimitInformation, &limits,
                                       sizeof(limits))) {
    fail("cannot start a process: {}", last_error());
  }
  return job;
}

// None, if there is no such program.
Descriptor start(const std::vector<std::string>& command, Descriptor output,
                 const Descriptor& job) {
  std::string line;
  for (const std::string& word : command) line += (line.empty() ? "" : " ") + as_one_word(word);
  std::wstring wide = utf8_path(line).native();
  const std::array streams{inheritable(GetStdHandle(STD_INPUT_HANDLE)),
                           inheritable(handle_of(output)),
                           inheritable(GetStdHandle(STD_ERROR_HANDLE))};
  STARTUPINFOW startup = {};
  startup.cb = sizeof(startup);
  startup.dwFlags = STARTF_USESTDHANDLES;
  startup.hStdInput = handle_of(streams[0]);
  startup.hStdOutput = handle_of(streams[1]);
  startup.hStdError = handle_of(streams[2]);
  PROCESS_INFORMATION started = {};
  // Suspended, so that whatever it starts is in the job too.
  if (!CreateProcessW(nullptr, wide.data(), nullptr, nullptr, TRUE, CREATE_SUSPENDED, nullptr,
                      nullptr, &startup, &started)) {
    return Descriptor();
  }
  Descriptor process = owning(started.hProcess);
  const Descriptor thread = owning(started.hThread);
  if (!AssignProcessToJobObject(handle_of(job), started.hProcess)) {
    const std::string reason = last_error();
    TerminateProcess(started.hProcess, 1);
    fail("cannot start {}: {}", command[0], reason);
  }
  ResumeThread(started.hThread);
  return process;
}

std::string describe_failure(DWORD status) {
  constexpr DWORD kFirstException = 0x80000000;
  if (status >= kFirstException) return fmt::format("its process died: exception {:#x}", status);
  return status == 0 ? "" : fmt::format("its process ended with status {}", status);
}

UINT original_code_page = 0;

void restore_console() { SetConsoleOutputCP(original_code_page); }

BOOL WINAPI on_console_event(DWORD /*event*/) {
  restore_console();
  return FALSE;  // The process then ends as usual.
}

}  // namespace

ProcessResult run_process(std::vector<std::string> command, double seconds) {
  HANDLE reading = nullptr;
  HANDLE writing = nullptr;
  const Descriptor job = make_job();
  if (!CreatePipe(&reading, &writing, nullptr, 0))
    fail("cannot start {}: {}", command[0], last_error());
  const Descriptor pipe = owning(reading);
  const Descriptor process = start(command, owning(writing), job);
  if (!process) return {.failure = fmt::format("{} cannot be started", command[0])};

  ProcessResult result;
  // A pipe without a name cannot be read with a time limit.
  std::thread reader([&] {
    std::array<char, 1 << 12> chunk;
    for (DWORD count = 0; ReadFile(reading, chunk.data(), DWORD(chunk.size()), &count, nullptr);)
      result.output.append(chunk.data(), count);
  });
  const auto limit = static_cast<DWORD>(std::clamp(1000 * seconds, 0.0, INFINITE - 1.0));
  result.timed_out = WaitForSingleObject(handle_of(process), limit) != WAIT_OBJECT_0;
  TerminateJobObject(handle_of(job), 1);
  WaitForSingleObject(handle_of(process), INFINITE);
  reader.join();
  DWORD status = 0;
  GetExitCodeProcess(handle_of(process), &status);
  result.failure = describe_failure(status);
  return result;
}

std::string own_program() {
  return utf8(asked_text(
      [](wchar_t* buffer, DWORD size) { return GetModuleFileNameW(nullptr, buffer, size); }));
}

std::FILE* take_standard_output() {
  const int number = _dup(_fileno(stdout));
  std::FILE* const output = number < 0 ? nullptr : _fdopen(number, "wb");
  // In a console program this also moves the handle that other runtimes ask the system for.
  if (!output || _dup2(_fileno(stderr), _fileno(stdout)) != 0) fail("there is no standard output");
  return output;
}

void prepare_command() {
  // What is printed is the same on every system, and the same as what is written to files.
  _setmode(_fileno(stdout), _O_BINARY);
  original_code_page = GetConsoleOutputCP();
  if (original_code_page == 0 || original_code_page == CP_UTF8) return;
  SetConsoleOutputCP(CP_UTF8);
  // The console outlives this process.
  std::atexit(restore_console);
  SetConsoleCtrlHandler(on_console_event, TRUE);
}

}  // namespace pumice::os
