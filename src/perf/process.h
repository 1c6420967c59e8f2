#pragma once

#include <string>
#include <vector>

namespace pumice::perf {

struct ProcessResult {
  std::string output;
  bool timed_out = false;
  /// How it ended, in words. Empty if with status 0.
  std::string failure;
};

/// Runs a command and collects its standard output. The command is killed, with all that it
/// started, after `seconds`; it is also killed if this process ends.
ProcessResult run_process(std::vector<std::string> command, double seconds);

}  // namespace pumice::perf
