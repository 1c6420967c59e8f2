#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "compiler/executable.h"
#include "tools/cli/files.h"
#include "tools/gate/bench_request.h"
#include "tools/images/image.h"

namespace pumice::cli {

enum ExitStatus : uint8_t { kDone = 0, kCheckFailed = 1, kBadInput = 2, kDeviceFailed = 3 };

/// The arguments of all commands; each reads its own.
struct Arguments {
  std::string model;
  Options options;
  bool json = false;
  std::vector<Destination> written;

  std::vector<std::string> inputs;
  Preprocessing preprocessing;
  std::string output;
  std::string labels;

  std::string html;
  std::string shaders;
  std::string dump_ir;
  bool show_fallbacks = false;
  bool show_ops = false;

  std::vector<std::string> expected;
  int repeats = 0;

  double budget = 30;

  std::string csv;
  std::string trace;
  size_t top = 10;
  double seconds = 1;
  bool remeasure = false;

  perf::OptionTexts option_texts;  // `options` and `preprocessing`, as they were given
  perf::BenchRequest bench;
  std::string margin;
  double timeout = 0;
  double tolerance = 0;
  std::string commit;
  std::string history;
  std::string against;
  std::string baseline;
  std::string results;
  std::string markdown;
  bool list = false;
  bool accept = false;
  bool allow_other_unit = false;
  bool first = false;
};

ExitStatus run_command(const Arguments& arguments);
ExitStatus plan_command(const Arguments& arguments);
ExitStatus pack_command(const Arguments& arguments);
ExitStatus check_command(const Arguments& arguments);
ExitStatus profile_command(const Arguments& arguments);
ExitStatus bench_command(const Arguments& arguments);
ExitStatus measure_command(const Arguments& arguments);
ExitStatus compare_command(const Arguments& arguments);
ExitStatus history_command(const Arguments& arguments);
ExitStatus tune_command(const Arguments& arguments);
ExitStatus tiles_command(const Arguments& arguments);
ExitStatus devices_command(const Arguments& arguments);

/// The files given with -i, in the order of the model's inputs.
std::vector<Array> read_inputs(const Arguments& arguments, const Executable& executable);
/// The same, or if none were given, random ones and a note that says so.
std::vector<Array> read_or_invent_inputs(const Arguments& arguments, const Executable& executable);
Array read_npy_file(const std::string& path);

}  // namespace pumice::cli
