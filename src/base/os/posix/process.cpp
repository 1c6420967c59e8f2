#include "base/os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <sys/prctl.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstring>

#include "base/fail.h"

namespace pumice::os {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kCannotStart = 127;

#ifdef __APPLE__
// Nothing ends a child with its parent here, so it stays in the group that Ctrl-C reaches.
constexpr bool kHasOwnGroup = false;

void end_with_parent() {}

bool open_pipe(std::array<int, 2>& ends) {
  return pipe(ends.data()) == 0 && fcntl(ends[0], F_SETFD, FD_CLOEXEC) == 0 &&
         fcntl(ends[1], F_SETFD, FD_CLOEXEC) == 0;
}
#else
constexpr bool kHasOwnGroup = true;

void end_with_parent() { prctl(PR_SET_PDEATHSIG, SIGKILL); }

bool open_pipe(std::array<int, 2>& ends) { return pipe2(ends.data(), O_CLOEXEC) == 0; }
#endif

[[noreturn]] void become(char** command, int output, pid_t parent) {
  if (kHasOwnGroup) setpgid(0, 0);
  end_with_parent();
  signal(SIGTTOU, SIG_IGN);  // Its group is not the terminal's, yet its notes go there.
  if (getppid() == parent && dup2(output, STDOUT_FILENO) >= 0) execvp(command[0], command);
  _exit(kCannotStart);
}

std::string describe_failure(const std::string& program, int status) {
  if (WIFSIGNALED(status)) return fmt::format("its process died: {}", strsignal(WTERMSIG(status)));
  if (WEXITSTATUS(status) == kCannotStart) return fmt::format("{} cannot be started", program);
  return status == 0 ? "" : fmt::format("its process ended with status {}", WEXITSTATUS(status));
}

}  // namespace

ProcessResult run_process(std::vector<std::string> command, double seconds) {
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  std::array<int, 2> ends{};
  const pid_t parent = getpid();
  const pid_t child = open_pipe(ends) ? fork() : -1;
  if (child < 0) fail("cannot start {}: {}", command[0], std::strerror(errno));
  if (child == 0) become(words.data(), ends[1], parent);
  if (kHasOwnGroup) setpgid(child, child);
  close(ends[1]);

  ProcessResult result;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  pollfd pipe{ends[0], POLLIN, 0};
  int status = 0;
  // A driver may also hang while it shuts down, after the output has ended.
  while (pipe.fd >= 0 || waitpid(child, &status, WNOHANG) == 0) {
    if (Clock::now() > deadline) {
      kill(kHasOwnGroup ? -child : child, SIGKILL);
      waitpid(child, &status, 0);
      result.timed_out = true;
      break;
    }
    // Until its output ends it is measuring, and waking often would disturb it.
    const double left = std::chrono::duration<double, std::milli>(deadline - Clock::now()).count();
    if (poll(&pipe, 1, static_cast<int>(std::clamp(left, 1.0, pipe.fd >= 0 ? 1e6 : 2.0))) <= 0)
      continue;
    std::array<char, 1 << 16> chunk;
    const ssize_t count = read(pipe.fd, chunk.data(), chunk.size());
    if (count > 0) {
      result.output.append(chunk.data(), count);
    } else {
      pipe.fd = -1;
    }
  }
  close(ends[0]);
  result.failure = describe_failure(command[0], status);
  return result;
}

std::string own_program() {
#ifdef __APPLE__
  std::array<char, PATH_MAX> path{};
  uint32_t size = path.size();
  if (_NSGetExecutablePath(path.data(), &size) != 0) fail("this program's path is too long");
  return path.data();
#else
  return "/proc/self/exe";
#endif
}

std::FILE* take_standard_output() {
  std::FILE* const output = fdopen(dup(STDOUT_FILENO), "w");
  if (!output || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) fail("there is no standard output");
  return output;
}

void prepare_command() { signal(SIGXFSZ, SIG_IGN); }

}  // namespace pumice::os
