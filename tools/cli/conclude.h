#pragma once

#include <sstream>

#include "reports/table.h"
#include "tools/check/verdict.h"
#include "tools/cli/commands.h"

namespace pumice::cli {

/// How every command that judges ends: with the objections, and their exit status.
inline ExitStatus conclude(const reports::Verdict& verdict) {
  std::fflush(stdout);
  for (const std::string& objection : verdict.objections()) {
    std::istringstream lines("pumice: " + objection);
    for (std::string line; std::getline(lines, line);)
      fmt::print(stderr, "{}\n", reports::printable(line));
  }
  return static_cast<ExitStatus>(verdict.status());
}

}  // namespace pumice::cli
