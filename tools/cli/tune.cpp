#include "tools/check/tune.h"

#include <chrono>
#include <iostream>

#include "base/os/paths.h"
#include "base/os/system.h"
#include "reports/plan.h"
#include "runtime/tuning_file.h"
#include "tools/check/tile_server.h"
#include "tools/check/verdict.h"
#include "tools/cli/commands.h"

namespace pumice::cli {

ExitStatus tune_command(const Arguments& arguments) {
  using Clock = std::chrono::steady_clock;
  reports::adapter_under_test(arguments.options, arguments.model);
  const std::filesystem::path path = tuning_path(arguments.options);
  Session session(Source(utf8_path(arguments.model)), prepare_tuning(arguments.options));
  const std::vector<Array> inputs = read_or_invent_inputs(arguments, session.executable());

  const bool is_terminal = os::is_terminal(stderr);
  const auto start = Clock::now();
  double last_shown = -1e9;
  const reports::TuneResult result =
      reports::tune(session, inputs, arguments.budget, [&](const reports::TuneResult& so_far) {
        const double elapsed = std::chrono::duration<double>(Clock::now() - start).count();
        if (!is_terminal && elapsed < last_shown + 5) return;
        last_shown = elapsed;
        fmt::print(stderr, "pumice: {} tiles tried in {:.0f} of {:g} s{}", so_far.tried, elapsed,
                   arguments.budget, is_terminal ? '\r' : '\n');
      });
  if (is_terminal) fmt::print(stderr, "\n");

  save_tuning(arguments.options, session.executable().profile, result.winners);
  fmt::print("Tried {} tiles on {}, and kept {} in {}.\n", result.tried,
             session.executable().device_name(), result.winners.size(), utf8(path));
  if (result.rounds_discarded > 0)
    fmt::print("{} rounds gave a wrong result or did not compile, and were discarded.\n",
               result.rounds_discarded);
  fmt::print("Device time: {:.1f} us before, {:.1f} us after.\n", result.microseconds_before,
             result.microseconds_after);
  return kDone;
}

ExitStatus tiles_command(const Arguments& arguments) {
  // As for `plan`, a target alone needs no device.
  if (!arguments.options.target.empty() && arguments.options.device.empty()) {
    std::vector<Executable> methods;
    reports::plan_file(Source(utf8_path(arguments.model)), arguments.options,
                       {.on_method = [&](const Executable& each) { methods.push_back(each); }});
    reports::serve_tiles(methods.at(0), std::cin, std::cout);
    return kDone;
  }
  reports::adapter_under_test(arguments.options, arguments.model);
  Session session(Source(utf8_path(arguments.model)), arguments.options);
  const std::vector<Array> inputs = read_or_invent_inputs(arguments, session.executable());
  reports::TileTimer timer(session, inputs);
  reports::serve_tiles(timer, std::cin, std::cout);
  return kDone;
}

}  // namespace pumice::cli
