#include "runtime/pack.h"

#include "base/os/paths.h"
#include "reports/table.h"
#include "runtime/devices.h"
#include "tools/cli/commands.h"

namespace pumice::cli {

ExitStatus pack_command(const Arguments& arguments) {
  if (arguments.output.empty()) fail("--output must name a file");
  const uint64_t bytes =
      pack(Source(utf8_path(arguments.model)), arguments.options, utf8_path(arguments.output));
  note(arguments.options, fmt::format("wrote {}, of {}", arguments.output,
                                      reports::format_amount(static_cast<double>(bytes), "B")));
  return kDone;
}

}  // namespace pumice::cli
