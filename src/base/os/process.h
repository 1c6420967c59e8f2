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
/// started, after `seconds`; it is also killed if this process ends.
ProcessResult run_process(std::vector<std::string> command, double seconds);

/// For `run_process`: this very program, even if its file has been replaced since.
std::string own_program();

/// Gives standard output, and sends all that is printed from now on to standard error.
std::FILE* take_standard_output();

/// Makes a write past the limit on a file's size fail, where it would end the process.
void survive_file_size_limit();

}  // namespace pumice::os
