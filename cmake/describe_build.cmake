# Writes OUTPUT, which defines tools/cli/build.h. It runs at every build, to follow the commit.
execute_process(
  COMMAND git --git-dir=.git describe --always --dirty --abbrev=40 --exclude=*
  WORKING_DIRECTORY ${SOURCE} OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT [[
#include "tools/cli/build.h"
const pumice::cli::Build pumice::cli::kBuild{"@commit@", "@TYPE@", "@COMPILER@", @LTO@ == 1};
]])
