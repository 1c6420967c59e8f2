#include "base/os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>

#include "base/fail.h"

namespace pumice::os {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kCannotStart = 127;

[[noreturn]] void become(char** command, int output, pid_t parent) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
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
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) fail("cannot start {}: {}", command[0], std::strerror(errno));
  if (child == 0) become(words.data(), ends[1], parent);
  setpgid(child, child);
  close(ends[1]);

  ProcessResult result;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  pollfd pipe{ends[0], POLLIN, 0};
  int status = 0;
  // A driver may also hang while it shuts down, after the output has ended.
  while (pipe.fd >= 0 || waitpid(child, &status, WNOHANG) == 0) {
    if (Clock::now() > deadline) {
      kill(-child, SIGKILL);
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

std::string own_program() { return "/proc/self/exe"; }

std::FILE* take_standard_output() {
  std::FILE* const output = fdopen(dup(STDOUT_FILENO), "w");
  if (!output || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) fail("there is no standard output");
  return output;
}

void survive_file_size_limit() { signal(SIGXFSZ, SIG_IGN); }

}  // namespace pumice::os
