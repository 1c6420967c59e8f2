#pragma once

#include <cstdio>
#include <string>
#include <vector>

namespace pumice::os {

struct ProcessResult {
  std::string output;
  bool timed_out = false;
  /// How it ended, in words. Empty if with status 0.
  std::string failure;
};

/// Runs a command and collects its standard output. The command is killed, with all that it
/// started, after `seconds`; it is also killed if this process ends. On macOS only the command
/// itself is killed, and only after `seconds` or by Ctrl-C.
ProcessResult run_process(std::vector<std::string> command, double seconds);

/// For `run_process`: this very program. On Linux, even if its file has been replaced since.
std::string own_program();

/// Gives standard output, and sends all that is printed from now on to standard error.
std::FILE* take_standard_output();

/// For the start of `main`. A write past the limit on a file's size then fails, where it would end
/// the process, and a Windows console shows UTF-8.
void prepare_command();

}  // namespace pumice::os
